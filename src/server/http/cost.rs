//! What a body will take in memory, found before any of it is built.
//!
//! A JSON value takes 72 bytes however short it is, and the smallest array or object several hundred. A conversation is
//! then copied a few times on its way to tokens. The weights cover the worst of that, as measured.

use std::fmt;

use serde::Deserializer;
use serde::de::{DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

pub const BYTE_COST: usize = 16;
/// Of a key, too.
const VALUE_COST: usize = 256;
const CONTAINER_COST: usize = 1024;
/// The fields whose text is parsed as JSON in its turn.
const NESTED: [&str; 2] = ["arguments", "json_schema"];

/// Fails as parsing it would.
pub fn of_text(text: &str) -> serde_json::Result<usize> {
    let mut tally = Tally::default();
    tally.add_text(text).map(|()| tally.values + BYTE_COST * text.len())
}

/// What a value takes that is kept as it is, with a copy or two.
pub fn of_value(value: &Value) -> usize {
    let mut tally = Tally::default();
    // A value is always valid.
    let _ = tally.deserialize(value);
    tally.values + 3 * tally.string_bytes
}

#[derive(Default)]
struct Tally {
    values: usize,
    string_bytes: usize,
    /// Whether the last string was one of [`NESTED`].
    follows_nested_key: bool,
    /// Text within such text stays text.
    is_nested: bool,
}

impl Tally {
    fn add_text(&mut self, text: &str) -> serde_json::Result<()> {
        let mut input = serde_json::Deserializer::from_str(text);
        self.deserialize(&mut input).and_then(|()| input.end())
    }

    fn add<E>(&mut self, cost: usize) -> Result<(), E> {
        self.values += cost;
        self.follows_nested_key = false;
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for &mut Tally {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Tally {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        self.add(VALUE_COST)
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        self.add(VALUE_COST)
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        self.add(VALUE_COST)
    }

    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        self.add(VALUE_COST)
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        self.add(VALUE_COST)
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        if self.follows_nested_key && !self.is_nested {
            let mut inner = Tally { is_nested: true, ..Tally::default() };
            // What comes before a fault is built too.
            let _ = inner.add_text(text);
            self.values += inner.values;
        }
        self.values += VALUE_COST;
        self.string_bytes += text.len();
        self.follows_nested_key = NESTED.contains(&text);
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        self.add(CONTAINER_COST)?;
        while items.next_element_seed(&mut *self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        self.add(CONTAINER_COST)?;
        while members.next_key_seed(&mut *self)?.is_some() {
            members.next_value_seed(&mut *self)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_count_and_so_do_those_in_text_that_is_parsed_again() {
        let values = |text: &str| of_text(text).unwrap() - BYTE_COST * text.len();
        assert_eq!(values(r#"{"a": [1, null, "[[]]"]}"#), 2 * 1024 + 4 * 256);
        assert_eq!(values(r#"{"\u0061rguments": "\u005b[], 2"}"#), 3 * 1024 + 3 * 256);
    }
}
