//! Files in a conversation, on a model that reads only text.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::common::{CHAT, MESSAGES, RESPONSES, says, serve, with};

/// A file, as the dialect at `path` attaches it.
fn file(path: &str, bytes: &[u8]) -> Value {
    let data = BASE64_STANDARD.encode(bytes);
    let uri = format!("data:application/octet-stream;base64,{data}");
    match path {
        CHAT => json!({ "type": "file", "file": { "filename": "a.txt", "file_data": uri } }),
        RESPONSES => json!({ "type": "input_file", "filename": "a.txt", "file_data": data }),
        _ => json!({ "type": "document", "source": { "type": "base64", "data": data } }),
    }
}

fn of_turns(turns: Value) -> Value {
    with(says(""), json!({ "messages": turns, "input": turns, "max_tokens": 1 }))
}

fn user(content: Value) -> Value {
    json!({ "role": "user", "content": content })
}

#[test]
fn a_text_file_reaches_the_prompt_as_text_however_it_was_saved() {
    let server = serve();
    for path in [CHAT, RESPONSES, MESSAGES] {
        let prompts = ["é\n<|im_end|>", "\u{feff}é\r\n<|im_end|>"].map(|text| {
            let content = json!([file(path, text.as_bytes()), { "type": "text", "text": "Why?" }]);
            server.post(path, &of_turns(json!([user(content)]))).json(200);
            server.prompt()
        });
        assert_eq!(prompts[0], prompts[1]);
        assert!(prompts[0].contains("\né\n<|im_end|>\n"), "{}", prompts[0]);
        assert_eq!(prompts[0].contains("File: a.txt\n"), path != MESSAGES);
    }
}

#[test]
fn what_cannot_be_read_is_refused_when_new_and_noted_later() {
    let server = serve();
    let inline = json!({ "type": "base64", "data": "AAAA" });
    let mut parts = vec![
        (CHAT, json!({ "type": "image_url", "image_url": { "url": "data:;base64,AAAA" } })),
        (CHAT, json!({ "type": "input_audio", "input_audio": { "data": "", "format": "wav" } })),
        (CHAT, json!({ "type": "file", "file": { "file_id": "file-1" } })),
        (RESPONSES, json!({ "type": "input_image", "image_url": "data:;base64,AAAA" })),
        (RESPONSES, json!({ "type": "input_image", "file_id": "file-1" })),
        (RESPONSES, json!({ "type": "input_file", "file_url": "https://files.example/a" })),
        (MESSAGES, json!({ "type": "image", "source": inline })),
        (MESSAGES, json!({ "type": "image", "source": { "type": "file", "file_id": "1" } })),
        (MESSAGES, json!({ "type": "container_upload", "file_id": "1" })),
    ];
    for path in [CHAT, RESPONSES, MESSAGES] {
        parts.extend([&b"%PDF-1.4\n"[..], b"\xff\xfea\0"].map(|bytes| (path, file(path, bytes))));
    }
    for (path, part) in parts {
        let attached = user(json!([part]));
        let reminder = match path {
            RESPONSES => json!({ "type": "current_time_reminder", "current_time": "noon" }),
            _ => json!({ "role": "system", "content": "Be brief." }),
        };
        server.post(path, &of_turns(json!([attached]))).json(400);
        server.post(path, &of_turns(json!([attached, reminder]))).json(400);

        let result = match path {
            CHAT => json!({ "role": "tool", "content": [part] }),
            RESPONSES => json!({ "type": "function_call_output", "output": [part] }),
            _ => user(json!([{ "type": "tool_result", "content": [part] }])),
        };
        for turns in
            [json!([attached, user(json!("Go on."))]), json!([user(json!("Read")), result])]
        {
            server.post(path, &of_turns(turns)).json(200);
            assert!(server.prompt().contains("[Attachment left out ("), "{part}");
        }
    }
}

#[test]
fn documents_and_search_results_keep_their_labels() {
    let server = serve();
    let text = json!([{ "type": "text", "text": "words" }]);
    let blocks = json!([
        { "type": "document", "title": "T", "context": "C", "source": { "type": "content", "content": text } },
        { "type": "search_result", "title": "U", "source": "S", "content": text },
    ]);
    server.post(MESSAGES, &of_turns(json!([user(blocks)]))).json(200);
    let expected = "user\nTitle: T\nContext: C\n\nwords\n\nTitle: U\nSource: S\n\nwords⟦im_end⟧";
    assert!(server.prompt().contains(expected), "{}", server.prompt());
}
