//! The rules for arguments that are written as tags. A string has no quotes, so they end it exactly where the parser
//! does: at its closing tag, or where a model has left that out.

use serde_json::Value;

use super::values::{MAX_DEPTH, if_complete, keyed, repeated};
use super::writer::{BLANKS, Writer, quote};
use crate::text::chat::form::{Arguments, KEY, Tagged};
use crate::text::chat::schema::{Branch, Kind};

/// The ways to write one value, each with its closing tag.
#[derive(Default)]
struct Choices {
    takes_any_string: bool,
    listed_strings: Vec<String>,
    others: Vec<String>,
}

impl Writer<'_> {
    /// The arguments of a tool, and `tail`.
    pub fn tagged_arguments(&mut self, tagged: &Tagged, schema: &Value, tail: &str) -> String {
        self.once("tagged", schema, |writer, _| {
            let branches = writer.resolver.branches(schema);
            branches.iter().map(|branch| writer.members(tagged, branch, tail)).collect::<Vec<_>>().join(" | ")
        })
    }

    /// An object's members, and `end`.
    fn members(&mut self, tagged: &Tagged, branch: &Branch, end: &str) -> String {
        self.once(&format!("members {end}"), &branch.0.clone().into(), |writer, name| {
            let (properties, required) = branch.properties();
            let key_open = writer.markup(&tagged.key_open);
            let closing = writer.markup(end.trim_start());
            let other = branch.others().filter(|_| properties.is_empty() || !tagged.nests());
            let other = other.map(|schema| writer.any_member(tagged, schema, &properties));
            if properties.is_empty() {
                let members = other.map(|member| format!("({member} {BLANKS})*"));
                return format!("{BLANKS} {} {closing}", members.unwrap_or_default());
            }

            let value_open = writer.markup(&tagged.value_open);
            let next = format!("{name}_next");
            let text = format!("{name}_text");
            let may_slip = tagged.typed_opens.is_empty() && !tagged.nests();
            let mut members = Vec::new();
            let mut slips = Vec::new();
            for (index, &(key, schema)) in properties.iter().enumerate() {
                let close = tagged.close_of(key);
                let choices = writer.choices(tagged, schema, &close);
                let value = if !may_slip {
                    format!("{} {next}::_", writer.opened(tagged, choices, &close))
                } else if choices.takes_any_string {
                    format!("{text}::_")
                } else {
                    format!("({}) {next}::_", [choices.listed_strings, choices.others].concat().join(" | "))
                };
                let body = format!("{name}_value{index}");
                writer.define(&format!("{body}::_"), &value);
                let opening = if may_slip { value_open.as_str() } else { "" };
                members.push(keyed(index, &format!("{BLANKS} {key_open} {} {opening}", quote(key)), &body));
                if may_slip && !writer.has_control(&tagged.open_of("")) {
                    slips.push(keyed(index, &writer.until(&format!("\n{}", tagged.open_of(key))), &body));
                }
            }
            members.extend(other.map(|member| format!("{BLANKS} {member} {next}::_")));
            members.push(format!("{BLANKS} {closing} {}", if_complete(required)));
            writer.define(&format!("{next}::_"), &members.join(" | "));
            if may_slip {
                let closed = writer.until(&tagged.value_close);
                slips.push(format!("{closed} {next}::_"));
                if !writer.has_control(&tagged.value_close) {
                    // The closing tag in the middle of a line is part of the string.
                    slips.push(format!("{closed} / ?[^\\s<]/ {text}::_"));
                }
                slips.push(writer.until(&format!("\n{}", end.trim_start())));
                writer.define(&format!("{text}::_"), &slips.join(" | "));
            }
            format!("{next}::0x0")
        })
    }

    /// A member under a key that is not listed.
    fn any_member(&mut self, tagged: &Tagged, schema: &Value, listed: &[(&str, &Value)]) -> String {
        let key_open = self.markup(&tagged.key_open);
        let taken: String = listed.iter().map(|(key, _)| format!(" & ~{}", quote(key))).collect();
        let key = self.terminal(&format!(r#"/[^\s<>"\/][^<>"\n]{{0,127}}/{taken}"#));
        if !tagged.nests() {
            let choices = self.choices(tagged, schema, &tagged.value_close);
            return format!("{key_open} {key} {}", self.opened(tagged, choices, &tagged.value_close));
        }
        // No rule can repeat a key, so any may close.
        let (before, after) = tagged.value_close.split_once(KEY).unwrap_or_default();
        self.once("any member", &Value::Null, |writer, name| {
            let [value_open, close, end] = [tagged.value_open.as_str(), before, after].map(|text| writer.markup(text));
            format!("{key_open} {key} {value_open} ({} | {name}+ {close}) {key} {end}", writer.until(before))
        })
    }

    /// A value with the markup on both sides of it.
    fn opened(&mut self, tagged: &Tagged, mut choices: Choices, close: &str) -> String {
        if choices.takes_any_string {
            choices.listed_strings = vec![self.until(close)];
        }
        let value_open = self.markup(&tagged.value_open);
        let typed: Vec<_> = tagged.typed_opens.iter().map(|open| self.markup(open)).collect();
        let typed_open = if typed.is_empty() { value_open.clone() } else { format!("({})", typed.join(" | ")) };
        let strings = choices.listed_strings.iter().map(|string| format!("{value_open} {string}"));
        let others = choices.others.iter().map(|other| format!("{typed_open} {other}"));
        self.rule(&strings.chain(others).collect::<Vec<_>>().join(" | "))
    }

    fn choices(&mut self, tagged: &Tagged, schema: &Value, close: &str) -> Choices {
        let schema = if self.depth < MAX_DEPTH { schema } else { &Value::Null };
        let notation = if tagged.prints_python { Arguments::Python } else { Arguments::Json };
        let closing = self.markup(close);
        let pad = if tagged.is_padded { r#""\n"?"# } else { "" };
        let mut choices = Choices::default();
        for branch in self.resolver.branches(schema) {
            for kind in branch.kinds() {
                match (kind, branch.listed()) {
                    (Kind::String, None) => choices.takes_any_string = true,
                    (Kind::String, Some(listed)) => {
                        let texts: Vec<_> = listed.into_iter().filter_map(Value::as_str).map(quote).collect();
                        choices.listed_strings.push(format!("{pad} ({}) {pad} {closing}", texts.join(" | ")));
                    }
                    (Kind::Object, _) if tagged.nests() => choices.others.push(self.members(tagged, &branch, close)),
                    (Kind::Array, _) if tagged.nests() => {
                        let items = repeated(&branch, &self.item(tagged, branch.get("items")), "");
                        choices.others.push(format!("{items} {closing}"));
                    }
                    _ => {
                        let value = self.of_kind(&notation, &branch, kind);
                        choices.others.push(format!("{BLANKS} {value} {BLANKS} {closing}"));
                    }
                }
            }
        }
        choices
    }

    fn item(&mut self, tagged: &Tagged, schema: &Value) -> String {
        self.once("item", schema, |writer, _| {
            let close = tagged.close_of(Tagged::ITEM);
            let choices = writer.choices(tagged, schema, &close);
            let key_open = writer.markup(&tagged.key_open);
            format!("{key_open} {} {}", quote(Tagged::ITEM), writer.opened(tagged, choices, &close))
        })
    }
}
