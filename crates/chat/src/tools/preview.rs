//! The beginning of a call's arguments as JSON, written while the model is still at them.

use serde_json::Value;

/// It never closes the object, so the arguments of a call that comes to nothing are not JSON.
#[derive(Debug, Default)]
pub(super) struct Preview {
    /// The tool, once it is known and its arguments have begun.
    pub(super) tool: Option<usize>,
    pub(super) json: String,
    /// The last member is a string that has not ended.
    pub(super) in_string: bool,
}

impl Preview {
    /// Adds to an argument that is a string.
    pub(super) fn extend(&mut self, key: &str, text: &str) {
        if !std::mem::replace(&mut self.in_string, true) {
            self.key(key);
            self.json.push('"');
        }
        let quoted = Value::from(text).to_string();
        self.json += &quoted[1..quoted.len() - 1];
    }

    /// Ends an argument. `value` is written unless all of it has been, by [`extend`](Self::extend).
    pub(super) fn end(&mut self, key: &str, value: &Value) {
        if std::mem::take(&mut self.in_string) {
            self.json.push('"');
        } else {
            self.key(key);
            self.json += &value.to_string();
        }
    }

    fn key(&mut self, key: &str) {
        self.json.push(if self.json.is_empty() { '{' } else { ',' });
        self.json += &Value::from(key).to_string();
        self.json.push(':');
    }
}
