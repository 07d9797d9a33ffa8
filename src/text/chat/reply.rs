//! What a reply is made of.

#[derive(Debug, Clone, PartialEq)]
pub enum ReplyPart {
    Reasoning(String),
    Text(String),
    /// The start of a call to a declared tool, or all of it.
    Call(Call),
    /// More of the last call.
    Arguments {
        json: String,
        is_last: bool,
    },
}

#[derive(Debug, Clone, PartialEq)]
pub struct Call {
    pub id: String,
    pub name: String,
    /// A JSON object, or the start of one.
    pub arguments: String,
    /// Whether all of the arguments are there. In a finished reply, any other call was cut off.
    pub is_whole: bool,
}

impl ReplyPart {
    /// Adds it to a list, in which it becomes one with a part that it continues.
    pub fn append_to(self, parts: &mut Vec<Self>) {
        match (parts.last_mut(), self) {
            (_, Self::Text(text) | Self::Reasoning(text) | Self::Arguments { json: text, is_last: false })
                if text.is_empty() => {}
            (Some(Self::Text(last)), Self::Text(text)) | (Some(Self::Reasoning(last)), Self::Reasoning(text)) => {
                last.push_str(&text);
            }
            (
                Some(
                    Self::Call(Call { arguments, is_whole, .. })
                    | Self::Arguments { json: arguments, is_last: is_whole },
                ),
                Self::Arguments { json, is_last },
            ) => {
                arguments.push_str(&json);
                *is_whole = is_last;
            }
            (_, part) => parts.push(part),
        }
    }
}

/// Where reasoning goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum ReasoningFormat {
    #[default]
    Apart,
    /// It stays in the text, with its tags.
    Inline,
}
