//! What a model from Ollama's store brings besides its weights.

use serde_json::Value;

use super::options;
use crate::error::Result;
use crate::hub::stores::Modelfile;
use crate::server::chat;
use crate::server::http::json::Field;
use crate::text::chat::{Message, Role};

/// Its parameters, as a request's fields.
pub fn defaults(modelfile: &Modelfile) -> Result<Value> {
    options::as_fields(&Field::root(&modelfile.parameters()?)).map(Value::from)
}

/// Its system prompt and its messages.
pub fn preamble(modelfile: &Modelfile) -> Result<Vec<Message>> {
    let system = modelfile.system()?.filter(|text| !text.trim().is_empty());
    let mut preamble = Vec::from_iter(system.map(|text| Message::new(Role::System, text)));
    for message in Field::root(&modelfile.messages()?).items()? {
        preamble.push(Message::new(chat::role(&message)?, message.get("content").text()?));
    }
    Ok(preamble)
}
