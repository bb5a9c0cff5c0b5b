//! What every request passes through: the key, CORS, its id, and the shape of its error.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, AUTHORIZATION, CONTENT_TYPE, RETRY_AFTER,
};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Extension, body::Body};
use serde_json::Value;
use subtle::ConstantTimeEq;
use tracing::info;

use super::App;
use crate::dialects::random_id;
use crate::error::{ApiError, Vendor};

#[derive(Clone)]
pub(super) struct RequestId(pub(super) String);

pub(super) fn json(value: &Value) -> Response {
    ([(CONTENT_TYPE, "application/json")], Body::from(value.to_string())).into_response()
}

/// [`pass`] writes the body, since it knows the vendor.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        Extension(self).into_response()
    }
}

pub(super) async fn pass(
    State(app): State<Arc<App>>,
    mut request: Request,
    next: Next,
) -> Response {
    let (settings, path, id) = (app.settings(), request.uri().path(), random_id("req_"));
    let vendor = if path.starts_with("/v1/messages") { Vendor::Anthropic } else { Vendor::OpenAi };
    let (is_api, is_open) = (path.starts_with("/v1/"), path == "/health");
    let admitted = |key: &String| is_open || presents(request.headers(), key);
    let mut response = if settings.cors && request.method() == Method::OPTIONS {
        // The wildcard does not cover Authorization.
        let headers = (ACCESS_CONTROL_ALLOW_HEADERS, "Authorization, *");
        let methods = (ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE, OPTIONS");
        (StatusCode::NO_CONTENT, [headers, methods]).into_response()
    } else if settings.api_key.as_ref().is_none_or(admitted) {
        request.extensions_mut().insert(RequestId(id.clone()));
        next.run(request).await
    } else {
        ApiError::WrongKey.into_response()
    };

    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        response = refusal(&error, vendor, &id);
    }
    if is_api {
        app.metrics.count_response(response.status().as_u16());
    }
    let headers = response.headers_mut();
    let name = if vendor == Vendor::Anthropic { "request-id" } else { "x-request-id" };
    headers.insert(name, id.try_into().expect("ids are letters and digits"));
    if settings.cors {
        headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
        headers.insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(name));
    }
    response
}

fn presents(headers: &HeaderMap, key: &str) -> bool {
    let bearer = headers.get(AUTHORIZATION).and_then(|value| {
        let (scheme, token) = value.as_bytes().split_at_checked("bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"bearer ").then_some(token)
    });
    let given = bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes));
    given.map(<[u8]>::trim_ascii).any(|given| given.ct_eq(key.as_bytes()).into())
}

fn refusal(error: &ApiError, vendor: Vendor, id: &str) -> Response {
    let (status, mut body) = (error.status(vendor), error.body(vendor));
    info!(request = %id, status = status.as_u16(), code = %error.code(), "refused");
    if vendor == Vendor::Anthropic {
        body["request_id"] = id.into();
    }
    let passes = matches!(error, ApiError::Overloaded | ApiError::QueueTimeout);
    (status, passes.then_some([(RETRY_AFTER, "1")]), json(&body)).into_response()
}
