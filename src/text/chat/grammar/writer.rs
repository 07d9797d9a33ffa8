//! Writes Lark rules. Methods return expressions.
//!
//! llguidance's lexer takes the longest lexeme that is allowed, and never goes back. So markup is cut into words and
//! single signs, of which none is the start of another in a way that could lead astray.

use std::collections::HashMap;
use std::fmt::Write;

use serde_json::Value;

use super::Grammar;
use crate::text::chat::cursor::is_joint;
use crate::text::chat::form::{Arguments, ID, INDEX, NAME};
use crate::text::chat::schema::Resolver;
use crate::text::chat::{Markup, Tool};

/// Blanks or none. They are bounded, or a cornered model writes them for ever.
pub const BLANKS: &str = "blanks";

const TERMINALS: &str = r#"
blanks: /[ \t]{1,8}|[ \t]?(\r?\n){1,3}[ \t]{0,40}/?
TEXT: /(.|\n)*/
STRING: /"([^"\\\x00-\x08\x0B\x0C\x0E-\x1F]|\\["\\\/bfnrt']|\\u[0-9a-fA-F]{4})*"/
SINGLE_QUOTED: /'([^'\\]|\\.)*'/
INTEGER: /-?(0|[1-9][0-9]{0,19})/
NUMBER: INTEGER /(\.[0-9]{1,20})?([eE][+-]?[0-9]{1,2})?/
"#;

pub fn quote(text: &str) -> String {
    Value::from(text).to_string().replace('\u{7F}', "\\u007f")
}

pub struct Writer<'a> {
    pub family: &'a Markup,
    pub resolver: Resolver<'a>,
    /// The name of the tool that is being written. Equal schemas of two tools differ in meaning if they have references.
    scope: &'a str,
    rules: String,
    /// The name of each rule, by its body or by what it is for.
    names: HashMap<String, String>,
    schemas: Vec<Value>,
    pub depth: usize,
}

impl<'a> Writer<'a> {
    pub fn new(family: &'a Markup) -> Self {
        let resolver = Resolver::new(&Value::Null);
        Self { family, resolver, scope: "", rules: String::new(), names: HashMap::new(), schemas: Vec::new(), depth: 0 }
    }

    pub fn finish(self, start: &str) -> Grammar {
        Grammar { lark: format!("start: {start}{TERMINALS}{}", self.rules), schemas: self.schemas }
    }

    pub fn begin_tool(&mut self, tool: &'a Tool) {
        self.resolver.root = &tool.parameters;
        self.scope = &tool.name;
    }

    /// A name for this purpose, and whether it is new.
    fn name(&mut self, prefix: char, purpose: String) -> (String, bool) {
        let count = self.names.len();
        let name = self.names.entry(purpose).or_insert_with(|| format!("{prefix}{count}")).clone();
        (name, self.names.len() > count)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        let _ = writeln!(self.rules, "{name}: {}", if body.trim().is_empty() { "\"\"" } else { body });
    }

    fn shared(&mut self, prefix: char, options: &str, body: &str) -> String {
        let (name, is_new) = self.name(prefix, format!("{prefix}{options} {body}"));
        if is_new {
            self.define(&format!("{name}{options}"), body);
        }
        name
    }

    pub fn rule(&mut self, body: &str) -> String {
        self.shared('r', "", body)
    }

    pub fn terminal(&mut self, body: &str) -> String {
        self.shared('T', "", body)
    }

    /// The one rule for this purpose and schema. `body` gets its name, and may lead back to it.
    pub fn once(&mut self, purpose: &str, schema: &Value, body: impl FnOnce(&mut Self, &str) -> String) -> String {
        let schema = schema.to_string();
        let scope = if schema.contains("\"$ref\"") { self.scope } else { "" };
        let (name, is_new) = self.name('r', format!("once {purpose} {scope} {schema}"));
        if is_new {
            self.depth += 1;
            let body = body(self, &name);
            self.depth -= 1;
            self.define(&name, &body);
        }
        name
    }

    /// A string or number under keywords that are left to llguidance.
    pub fn schema(&mut self, schema: Value) -> String {
        self.once("leaf", &schema.clone(), |writer, _| {
            writer.schemas.push(schema);
            format!("@schema{}", writer.schemas.len() - 1)
        })
    }

    /// The first control token in the text: its offset, spelling and expression.
    fn control(&self, text: &str) -> Option<(usize, &'a str, String)> {
        let found =
            self.family.controls.iter().filter_map(|(spelling, token)| Some((text.find(spelling)?, spelling, token)));
        let (at, spelling, token) = found.min_by_key(|&(at, spelling, _)| (at, usize::MAX - spelling.len()))?;
        Some((at, spelling, format!("<[{}]>", token.0)))
    }

    pub fn has_control(&self, text: &str) -> bool {
        self.control(text).is_some()
    }

    /// The family's own text, in which control tokens are meant. Blanks are free where the parser ignores them.
    pub fn markup(&mut self, text: &str) -> String {
        let is_word = |c: char| c.is_alphanumeric() || c == '_';
        // Tags that nest are matched by their exact spelling.
        let is_exact = matches!(&self.family.forms[0].arguments, Arguments::Tagged(tagged) if tagged.nests());
        let mut pieces = Vec::new();
        let mut rest = text;
        let mut before = ' ';
        while let Some(first) = rest.chars().next() {
            let length_of = |belongs: &dyn Fn(char) -> bool| rest.find(|c| !belongs(c)).unwrap_or(rest.len());
            let (length, piece) = match self.control(rest) {
                Some((0, spelling, token)) => (spelling.len(), token),
                _ if rest.starts_with(' ') && is_word(before) && rest[1..].starts_with(is_word) => (1, quote(" ")),
                _ if first.is_whitespace() => (length_of(&char::is_whitespace), BLANKS.into()),
                _ => {
                    let length = length_of(&is_word).max(first.len_utf8());
                    (length, quote(&rest[..length]))
                }
            };
            let parts_two = !before.is_whitespace() && !first.is_whitespace() && !is_word(first);
            if parts_two && !is_exact && is_joint(before, first) && !is_word(before) {
                pieces.push(BLANKS.into());
            }
            pieces.push(piece);
            before = rest[..length].chars().last().unwrap_or(first);
            rest = &rest[length..];
        }
        self.rule(&pieces.join(" "))
    }

    /// Markup with blanks allowed on each side.
    pub fn spaced(&mut self, text: &str) -> String {
        self.markup(&format!(" {} ", text.trim()))
    }

    /// Markup with what its signs stand for.
    pub fn pattern(&mut self, markup: &str, name: &str) -> String {
        let id = if self.family.has_short_ids { "/[a-zA-Z0-9]{9}/" } else { "/[a-zA-Z0-9_-]{1,48}/" };
        let mut pieces = Vec::new();
        for piece in markup.split_inclusive([NAME, ID, INDEX]) {
            pieces.push(self.markup(piece.trim_end_matches([NAME, ID, INDEX])));
            match piece.chars().last() {
                Some(NAME) => pieces.push(quote(name)),
                Some(ID) => pieces.push(id.into()),
                Some(INDEX) => pieces.push("/[0-9]{1,6}/".into()),
                _ => {}
            }
        }
        self.rule(&pieces.join(" "))
    }

    /// Any text up to the first `end`, and that.
    pub fn until(&mut self, end: &str) -> String {
        let spelled = self.shared('r', "[lazy]", &format!("TEXT {}", quote(end)));
        let Some((at, ..)) = self.control(end) else { return spelled };
        let text = if at == 0 { "TEXT".into() } else { self.terminal(&format!("TEXT {}", quote(&end[..at]))) };
        let rest = self.markup(&end[at..]);
        self.rule(&format!("{spelled} | {text} {rest}"))
    }
}
