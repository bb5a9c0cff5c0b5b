//! Every route.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, RawQuery, Request, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use serde_json::{Value, json};

use super::gate::{self, json};
use super::{App, exchange, intake};
use crate::dialects::{Dialect, anthropic, chat, check_model, completions, responses};
use crate::error::{ApiError, Result};

type Shared = State<Arc<App>>;

pub(super) fn router(app: Arc<App>) -> Router {
    let generate = |dialect: Dialect| {
        post(move |State(app): Shared, request: Request| exchange::generate(app, request, dialect))
    };
    let lacking = |feature: &'static str| -> MethodRouter<Arc<App>> {
        post(async move || {
            ApiError::invalid("not_supported", format!("{feature} is not supported"))
        })
    };
    Router::new()
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .route("/v1/models", get(models))
        .route("/v1/models/{*id}", get(model))
        .route("/v1/chat/completions", generate(chat::read))
        .route("/v1/completions", generate(completions::read))
        .route("/v1/responses", generate(responses::read))
        .route("/v1/responses/input_tokens", post(count_response))
        .route("/v1/responses/compact", lacking("compaction"))
        .route("/v1/responses/{id}", get(fetch_response).delete(delete_response))
        .route("/v1/responses/{id}/input_items", get(input_items))
        .route("/v1/responses/{id}/cancel", lacking("a background response"))
        .route("/v1/messages", generate(anthropic::read))
        .route("/v1/messages/count_tokens", post(count_messages))
        .method_not_allowed_fallback(async || ApiError::WrongMethod)
        .fallback(unknown)
        .layer(from_fn_with_state(app.clone(), gate::pass))
        .with_state(app)
}

async fn unknown() -> ApiError {
    let message = "no such route; OpenAI clients' base URL ends in /v1, and Anthropic's does not";
    ApiError::NotFound { code: "unknown_url", message: message.into() }
}

async fn health(State(app): Shared) -> impl IntoResponse {
    match app.generator.is_up() {
        true => (StatusCode::OK, json(&json!({ "status": "ok" }))),
        false => (StatusCode::SERVICE_UNAVAILABLE, json(&json!({ "status": "unavailable" }))),
    }
}

async fn metrics(State(app): Shared) -> impl IntoResponse {
    let format = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    ([(CONTENT_TYPE, format)], app.metrics.text())
}

/// With both vendors' members, since they share the route.
fn description(app: &App) -> Value {
    let (id, context) = (&app.preparer.model.id, app.preparer.context);
    json!({
        "id": id, "object": "model", "created": app.created, "owned_by": "ninfer",
        "max_model_len": context, "type": "model", "display_name": id,
    })
}

async fn models(State(app): Shared) -> Response {
    json(&json!({ "object": "list", "data": [description(&app)], "has_more": false }))
}

async fn model(State(app): Shared, Path(id): Path<String>) -> Result<Response> {
    check_model(&id, &app.preparer.model.id)?;
    Ok(json(&description(&app)))
}

async fn count_messages(State(app): Shared, body: Body) -> Result<Response> {
    let count = intake::count(&app, body, anthropic::read).await?;
    Ok(json(&json!({ "input_tokens": count })))
}

async fn count_response(State(app): Shared, body: Body) -> Result<Response> {
    let count = intake::count(&app, body, responses::read).await?;
    Ok(json(&json!({ "object": "response.input_tokens", "input_tokens": count })))
}

async fn fetch_response(State(app): Shared, Path(id): Path<String>) -> Result<Response> {
    Ok(json(&app.store.get(&id)?.response))
}

async fn delete_response(State(app): Shared, Path(id): Path<String>) -> Result<Response> {
    app.store.remove(&id)?;
    Ok(json(&json!({ "id": id, "object": "response.deleted", "deleted": true })))
}

async fn input_items(
    State(app): Shared,
    Path(id): Path<String>,
    RawQuery(query): RawQuery,
) -> Result<Response> {
    Ok(json(&app.store.get(&id)?.input_page(&query.unwrap_or_default())?))
}
