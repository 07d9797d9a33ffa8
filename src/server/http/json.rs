//! Reads request bodies as clients really write them, with errors that name the field.

use std::fmt::Display;

use serde_json::{Map, Value};

use super::cost;
use crate::error::{Context, Error, Result, bail, ensure};
use crate::sample::integer;

const NOT_JSON: &str = "the body is not valid JSON";

/// Text as editors and shells save it: UTF-8 or, after a byte order mark, UTF-16.
pub fn decode_text(bytes: &[u8]) -> Option<String> {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    match bytes {
        [0xFF, 0xFE, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    }
}

/// A body that is known to be valid JSON, and what parsing and answering it will take in memory.
pub struct Checked {
    text: String,
    pub cost: usize,
}

impl Checked {
    /// An empty body is an empty object.
    pub fn new(bytes: Vec<u8>) -> Result<Self> {
        let mut text = decode_text(&bytes).context(|| "the body is not UTF-8 text")?;
        drop(bytes);
        if text.trim().is_empty() {
            text = "{}".into();
        }
        let cost = cost::of_text(&text).or_else(|_| {
            text = mend_surrogates(&text);
            cost::of_text(&text)
        });
        let is_deep = cost.as_ref().is_err_and(|error| error.to_string().starts_with("recursion limit"));
        ensure!(!is_deep, "the body nests more than 127 levels deep");
        Ok(Self { cost: cost.context(|| NOT_JSON)?, text })
    }

    /// An array, as an object's only member.
    pub fn parse_list(self, name: &str) -> Result<Value> {
        let list: Vec<Value> = serde_json::from_str(&self.text).context(|| "the body must be a JSON array")?;
        Ok(Value::from_iter([(name, list)]))
    }

    /// An object, with the members of its `extra_params` moved up.
    pub fn parse(self) -> Result<Value> {
        let Value::Object(mut body) = serde_json::from_str(&self.text).context(|| NOT_JSON)? else {
            bail!("the body must be a JSON object")
        };
        match body.shift_remove("extra_params") {
            Some(Value::Object(extra)) => body.extend(extra),
            None | Some(Value::Null) => {}
            Some(_) => bail!("extra_params: must be an object"),
        }
        Ok(body.into())
    }
}

/// JavaScript cuts strings in the middle of a surrogate pair. The half that is left becomes U+FFFD.
fn mend_surrogates(mut rest: &str) -> String {
    let unit = |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
    let mut mended = String::with_capacity(rest.len());
    while let Some(at) = rest.find('\\') {
        let (before, escape) = rest.split_at(at);
        let (length, is_whole) = match (unit(escape), escape.get(6..).and_then(unit)) {
            (Some(0xD800..=0xDBFF), Some(0xDC00..=0xDFFF)) => (12, true),
            (Some(0xD800..=0xDFFF), _) => (6, false),
            _ => (escape.ceil_char_boundary(2), true),
        };
        mended.extend([before, if is_whole { &escape[..length] } else { "\\ufffd" }]);
        rest = &escape[length..];
    }
    mended + rest
}

/// A place in a request. What is absent reads as null.
#[derive(Debug, Clone)]
pub struct Field<'a> {
    pub value: &'a Value,
    path: String,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value) -> Self {
        Self { value, path: String::new() }
    }

    pub fn get(&self, key: &str) -> Self {
        Self {
            value: &self.value[key],
            path: if self.path.is_empty() { key.into() } else { [&self.path, ".", key].concat() },
        }
    }

    /// The first of several spellings that is given.
    pub fn first(&self, keys: &[&str]) -> Self {
        self.get(keys.iter().find(|key| !self.value[key].is_null()).unwrap_or(&keys[0]))
    }

    pub fn is_null(&self) -> bool {
        self.value.is_null()
    }

    pub fn invalid(&self, fault: impl Display) -> Error {
        self.locate(Error::invalid(fault))
    }

    /// The error, with the field's name in front.
    pub fn locate(&self, error: Error) -> Error {
        error.during(&self.path)
    }

    pub fn opt<T: Read<'a>>(&self) -> Result<Option<T>> {
        let read = || T::read(self.value).ok_or_else(|| self.invalid(format_args!("must be {}", T::NAME)));
        (!self.is_null()).then(read).transpose()
    }

    pub fn req<T: Read<'a>>(&self) -> Result<T> {
        self.opt()?.ok_or_else(|| self.invalid(format_args!("is required, and must be {}", T::NAME)))
    }

    /// Replaces `target` if the field is given.
    pub fn set<T: Read<'a>>(&self, target: &mut T) -> Result<()> {
        self.opt().map(|value| value.into_iter().for_each(|value| *target = value))
    }

    /// A string, which is empty if the field is absent.
    pub fn text(&self) -> Result<&'a str> {
        Ok(self.opt()?.unwrap_or_default())
    }

    /// The field, once it is known to be an object or absent.
    pub fn object(self) -> Result<Self> {
        self.opt::<&Map<String, Value>>().map(|_| self)
    }

    /// An array's items, which are none if the field is absent.
    pub fn items(&self) -> Result<impl Iterator<Item = Self> + use<'a>> {
        let items = self.opt::<&[Value]>()?.unwrap_or_default();
        let path = self.path.clone();
        Ok(items.iter().enumerate().map(move |(index, value)| Self { value, path: format!("{path}[{index}]") }))
    }

    /// The error for a word that is not among `known`.
    pub fn unknown(&self, known: &str) -> Error {
        self.invalid(format_args!("must be {known}"))
    }
}

pub trait Read<'a>: Sized {
    const NAME: &'static str;
    fn read(value: &'a Value) -> Option<Self>;
}

macro_rules! readable {
    ($($type:ty, $name:literal, $read:expr;)*) => {$(
        impl<'a> Read<'a> for $type {
            const NAME: &'static str = $name;
            fn read(value: &'a Value) -> Option<Self> {
                $read(value)
            }
        }
    )*};
}

readable! {
    bool, "true or false", Value::as_bool;
    i64, "an integer", integer;
    f64, "a number", Value::as_f64;
    usize, "an integer of 0 or more", |value| integer(value)?.try_into().ok();
    crate::Token, "a token id", |value| integer(value)?.try_into().ok().map(crate::Token);
    &'a str, "a string", Value::as_str;
    String, "a string", |value: &Value| value.as_str().map(String::from);
    &'a [Value], "an array", |value: &'a Value| value.as_array().map(Vec::as_slice);
    &'a Map<String, Value>, "an object", Value::as_object;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_a_surrogate_pair_is_replaced_and_the_rest_is_kept() {
        let parse = |bytes: &[u8]| Checked::new(bytes.to_vec())?.parse();
        let body = parse(br#"{"a": "\ud83d\ude00 \ud83d \ude00\\ud83d \u00e9"}"#).unwrap();
        assert_eq!(body["a"], "😀 \u{FFFD} \u{FFFD}\\ud83d é");
        assert!(parse("{\"a\": \"\\é\\".as_bytes()).is_err());
    }
}
