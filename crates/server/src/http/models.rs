//! Describes the model, under each name by which clients look for its context length.

use chrono::{DateTime, SecondsFormat};
use ninfer_chat::{Media, MediaKind};
use serde_json::{Value, json};

use super::app::App;

/// One entry serves every client, since they share the route.
pub(super) fn description(app: &App) -> Value {
    let id = &app.preparer.model.id;
    let context = app.preparer.context;
    let created = DateTime::from_timestamp(app.created as i64, 0).unwrap_or_default();
    json!({
        // OpenAI
        "id": id, "object": "model", "created": app.created, "owned_by": "ninfer",
        // Anthropic
        "type": "model", "display_name": id, "lifecycle": "active",
        "created_at": created.to_rfc3339_opts(SecondsFormat::Secs, true),
        "max_input_tokens": context, "max_tokens": context,
        // vLLM, OpenRouter, LM Studio and llama.cpp. Clients budget by these, so the model's trained
        // length would mislead them.
        "max_model_len": context,
        "context_length": context,
        "max_context_length": context, "loaded_context_length": context, "state": "loaded",
        "meta": { "n_ctx": context, "n_ctx_train": context },
    })
}

pub(super) fn list(app: &App) -> Value {
    let id = &app.preparer.model.id;
    json!({
        "object": "list", "data": [description(app)],
        "first_id": id, "last_id": id, "has_more": false,
    })
}

/// LM Studio's own list, whose clients choose models by their `type`.
pub(super) fn lm_studio_list(app: &App) -> Value {
    let mut model = description(app);
    model["type"] = if has_vision(app) { "vlm" } else { "llm" }.into();
    model["capabilities"] = json!(["tool_use"]);
    json!({ "object": "list", "data": [model] })
}

/// llama.cpp's `/props`.
pub(super) fn properties(app: &App) -> Value {
    json!({
        "default_generation_settings": { "n_ctx": app.preparer.context },
        "total_slots": app.concurrency,
        "model_alias": app.preparer.model.id,
        "modalities": { "vision": has_vision(app), "audio": false },
    })
}

fn has_vision(app: &App) -> bool {
    let image = Media { kind: MediaKind::Image, source: "".into() };
    app.preparer.model.vision.admit(&[image]).is_ok()
}
