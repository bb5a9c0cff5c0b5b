//! Who may call the server, and what its clients can learn of each other.

use serde_json::{Value, json};

use crate::common::client::{HttpResponse, PendingResponse};
use crate::common::{CHAT, MESSAGES, RESPONSES, TestServer, says, serve, serve_with, with};

fn ask(server: &TestServer, line: &str, headers: &str) -> HttpResponse {
    PendingResponse::send(server.address, line, headers, "").finish()
}

fn from_page(server: &TestServer, line: &str, origin: &str) -> HttpResponse {
    ask(server, line, &format!("Host: 192.0.2.1:8080\r\nOrigin: {origin}\r\n"))
}

fn with_key(server: &TestServer, key: &str, line: &str, body: &Value) -> HttpResponse {
    let header = format!("x-api-key: {key}\r\n");
    PendingResponse::send(server.address, line, &header, &body.to_string()).finish()
}

fn two_keys() -> TestServer {
    serve_with(|setup| setup.settings.api_keys = vec!["one".into(), "two".into()])
}

#[test]
fn a_foreign_page_is_refused_on_every_route_and_runs_nothing() {
    let server = serve();
    let foreign = [
        "https://foreign.example",
        "null",
        "http://localhost.foreign.example",
        "http://127.0.0.1.foreign.example",
        "http://foreignlocalhost",
        "http://192.0.2.1:81",
        "chrome-extension://abc",
    ];
    for origin in foreign {
        for line in ["GET /v1/models", "GET /health", "OPTIONS /v1/completions"] {
            let refusal = from_page(&server, line, origin);
            assert_eq!(refusal.json(403)["error"]["code"], "origin_not_allowed", "{origin}");
            assert!(!refusal.head.contains("allow-origin"));
        }
    }
    let page = "Origin: https://foreign.example\r\nContent-Type: text/plain\r\n";
    let post =
        PendingResponse::send(server.address, "POST /v1/messages", page, &says("x").to_string());
    assert_eq!(post.finish().json(403)["error"]["type"], "permission_error");
    assert_eq!(server.metric("prefilled_tokens_total"), 0);
}

#[test]
fn local_pages_web_views_and_listed_origins_can_read_the_response() {
    let listed = ["HTTPS://Chat.example:443/", "moz-extension://*"].map(|it| it.parse().unwrap());
    let server = serve_with(|setup| setup.settings.cors_origins = listed.into());
    let allowed = [
        "http://localhost:5173",
        "http://127.0.0.1",
        "https://[::1]:3000",
        "http://tauri.localhost",
        "vscode-webview://1a2b",
        "app://obsidian.md",
        "http://192.0.2.1:8080",
        "https://chat.example",
        "moz-extension://abc",
    ];
    for origin in allowed {
        for (line, status) in [("GET /v1/models", 200), ("OPTIONS /v1/messages", 204)] {
            let response = from_page(&server, line, origin);
            assert_eq!(response.status, status, "{origin}");
            assert!(response.head.contains(&format!("allow-origin: {origin}\r\n")));
            assert!(response.head.contains("vary: origin"));
        }
    }
    for near in ["http://chat.example", "https://chat.example:8443", "https://chat.example.net"] {
        from_page(&server, "GET /v1/models", near).json(403);
    }
    for mistake in ["chat.example", "https://chat.example/app", "https://*.example"] {
        assert!(mistake.parse::<ninfer_server::AllowedOrigin>().is_err());
    }
}

#[test]
fn a_rebound_name_is_refused_unless_it_is_listed() {
    let listed = vec!["LLM.example".parse().unwrap()];
    let server = serve_with(|setup| setup.settings.allowed_hosts = Some(listed));
    let status = |host: &str| ask(&server, "GET /metrics", &format!("Host: {host}\r\n")).status;
    for own in
        ["localhost:1", "[::1]:1", "10.0.0.2", "ninfer", "host.docker.internal", "llm.example:1"]
    {
        assert_eq!(status(own), 200, "{own}");
    }
    for foreign in
        ["foreign.example:8080", "localhost.foreign.example", "a.llm.example", "example."]
    {
        assert_eq!(status(foreign), 403, "{foreign}");
    }

    // As in a container, whose port may be published on loopback alone.
    let open = serve_with(|setup| setup.settings.allowed_hosts = None);
    ask(&open, "GET /v1/models", "Host: foreign.example\r\n").json(200);
    let rebound = "Host: foreign.example\r\nOrigin: http://foreign.example\r\n";
    ask(&open, "POST /v1/completions", rebound).json(403);
}

#[test]
fn the_key_guards_all_but_health_and_preflight() {
    let server = serve_with(|setup| {
        setup.settings.api_keys = vec!["other".into(), "k3y".into()];
        setup.settings.cors_origins = vec![ninfer_server::AllowedOrigin::any()];
    });
    for right in ["Authorization: bearer k3y\r\n", "Authorization: Bearer no\r\nX-Api-Key: k3y\r\n"]
    {
        ask(&server, "GET /v1/models", right).json(200);
    }
    for wrong in ["", "Authorization: k3y\r\n", "x-api-key: k3\r\n", "x-api-key: k3yy\r\n"] {
        for line in ["GET /metrics", "GET /props"] {
            assert_eq!(ask(&server, line, wrong).json(401)["error"]["code"], "invalid_api_key");
        }
    }
    let refusal = ask(&server, "POST /v1/messages", "").json(401);
    assert_eq!(refusal["error"]["type"], "authentication_error");
    assert_eq!(ask(&server, "GET /health", "").json(200)["status"], "ok");
    let preflight = from_page(&server, "OPTIONS /v1/messages", "https://foreign.example");
    assert!(preflight.status == 204 && preflight.head.contains("allow-origin: *"));
    assert!(!serve().ask("GET /health").head.contains("allow-origin"));
}

#[test]
fn keys_and_salts_keep_caches_apart() {
    let server = two_keys();
    let places = [
        (CHAT, "/usage/prompt_tokens_details/cached_tokens"),
        (MESSAGES, "/usage/cache_read_input_tokens"),
        (RESPONSES, "/usage/input_tokens_details/cached_tokens"),
    ];
    for (path, place) in places {
        let is_cached = |key, salt: Option<&str>| {
            let request =
                with(says(&path.repeat(20)), json!({ "cache_salt": salt, "max_tokens": 1 }));
            let reply = with_key(&server, key, &format!("POST {path}"), &request).json(200);
            reply.pointer(place).unwrap().as_u64().unwrap() >= 64
        };
        for (key, salt) in [("one", None), ("two", None), ("one", Some("s")), ("two", Some("s"))] {
            assert_eq!([is_cached(key, salt), is_cached(key, salt)], [false, true], "{path} {key}");
        }
    }
}

#[test]
fn a_stored_response_is_only_its_keys() {
    let server = two_keys();
    let stored = with_key(&server, "one", "POST /v1/responses", &says("secret")).json(200);
    let address = format!("{RESPONSES}/{}", stored["id"].as_str().unwrap());
    let referring = json!({ "input": [{ "id": stored["output"][0]["id"] }, { "role": "user", "content": "x" }] });
    let uses = [
        (format!("GET {address}"), Value::Null),
        (format!("GET {address}/input_items"), Value::Null),
        (
            format!("POST {RESPONSES}"),
            with(says("x"), json!({ "previous_response_id": stored["id"] })),
        ),
        (format!("POST {RESPONSES}/input_tokens"), referring),
        (format!("DELETE {address}"), Value::Null),
    ];
    for (line, body) in uses {
        with_key(&server, "two", &line, &body).json(404);
        with_key(&server, "one", &line, &body).json(200);
    }
}
