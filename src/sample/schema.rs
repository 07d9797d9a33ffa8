//! Prepares a JSON Schema for llguidance. A keyword that cannot be compiled costs only itself.

use llguidance::{ParserFactory, api::TopLevelGrammar};
use serde_json::{Map, Value, json};
use toktrie::ApproximateTokEnv;

use crate::error::{Result, bail};

/// The keywords whose value is a schema or a list of them, and those whose value holds one for each name.
const APPLICATORS: [&str; 7] =
    ["items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"];
const BY_NAME: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
/// Keywords that may compile one by one and fail where two schemas meet, in the order in which they are given up.
const COMBINED: [&str; 4] = ["patternProperties", "multipleOf", "pattern", "allOf"];

/// The schema of a whole answer. Blanks are bounded, or a cornered model writes them for ever.
pub fn for_document(schema: &Value, relaxes: bool) -> Result<Value> {
    let mut schema = match schema {
        Value::Object(_) => schema.clone(),
        Value::Bool(true) => json!({}),
        _ => bail!("it must be an object"),
    };
    if relaxes {
        // A schema that nothing can satisfy is the client's mistake, and stays an error.
        schema = Relaxer::new(false).relaxed(&schema);
    }
    if !schema.to_string().contains("\"allOf\":") {
        close_objects(&mut schema);
    }
    schema["x-guidance"] =
        json!({"lenient": true, "coerce_one_of": true, "whitespace_pattern": r" |\n{1,2}[ \t]{0,20}"});
    Ok(schema)
}

/// The schema of one string or number in a call.
pub fn for_leaf(schema: &Value, relaxes: bool) -> Value {
    let mut schema = if relaxes { Relaxer::new(true).relaxed(schema) } else { schema.clone() };
    schema["x-guidance"] = json!({"lenient": true, "whitespace_flexible": false});
    schema
}

/// Allows only the listed properties where a schema is silent about others, or a model invents keys without end.
/// Schemas that are merged with others stay open, since each lists only some.
fn close_objects(schema: &mut Value) {
    let Value::Object(map) = schema else { return };
    if let Some(Value::Object(listed)) = map.get("properties") {
        if ["anyOf", "oneOf", "$ref"].iter().any(|key| map.contains_key(*key)) {
            return;
        }
        let mut required = map.get("required").and_then(Value::as_array).into_iter().flatten();
        let lists_all = required.all(|key| key.as_str().is_some_and(|key| listed.contains_key(key)));
        if lists_all && !map.contains_key("minProperties") {
            map.entry("additionalProperties").or_insert(false.into());
        }
    }
    for (key, value) in map {
        match (key.as_str(), value) {
            ("properties" | "$defs" | "definitions", Value::Object(map)) => map.values_mut().for_each(close_objects),
            ("anyOf" | "oneOf" | "prefixItems", Value::Array(items)) => items.iter_mut().for_each(close_objects),
            ("items" | "additionalProperties", value) => close_objects(value),
            _ => {}
        }
    }
}

/// The schemas directly inside one.
fn children(keywords: &mut Map<String, Value>) -> Vec<&mut Value> {
    let mut children = Vec::new();
    for (keyword, value) in keywords {
        let is_applicator = APPLICATORS.contains(&keyword.as_str());
        match (value, is_applicator) {
            (Value::Array(schemas), true) => children.extend(schemas),
            (schema, true) => children.push(schema),
            (Value::Object(schemas), _) if BY_NAME.contains(&keyword.as_str()) => children.extend(schemas.values_mut()),
            _ => {}
        }
    }
    children
}

fn visit(schema: &mut Value, change: &impl Fn(&mut Map<String, Value>)) {
    if let Value::Object(keywords) = schema {
        change(keywords);
        for child in children(keywords) {
            visit(child, change);
        }
    }
}

struct Relaxer {
    /// Over single bytes, which makes a trial cheap.
    factory: ParserFactory,
    drops_contradictions: bool,
}

impl Relaxer {
    fn new(drops_contradictions: bool) -> Self {
        let factory = ParserFactory::new(&ApproximateTokEnv::single_byte_env(), Default::default(), &[]);
        let mut factory = factory.expect("a factory without slices can always be built");
        factory.quiet();
        Self { factory, drops_contradictions }
    }

    fn compiles(&self, mut schema: Value) -> bool {
        schema["x-guidance"] = json!({"lenient": true, "coerce_one_of": true});
        match self.factory.create_parser(TopLevelGrammar::from_json_schema(schema)) {
            Ok(_) => true,
            Err(error) => !self.drops_contradictions && format!("{error:#}").contains("Unsatisfiable"),
        }
    }

    fn relaxed(&self, root: &Value) -> Value {
        let mut schema = root.clone();
        visit(&mut schema, &|keywords| self.relax(keywords, root));
        for keyword in COMBINED {
            if !self.compiles(schema.clone()) {
                visit(&mut schema, &|keywords| _ = keywords.shift_remove(keyword));
            }
        }
        schema
    }

    /// Leaves the keywords of one schema that compile together, whatever the schemas inside it say.
    fn relax(&self, keywords: &mut Map<String, Value>, root: &Value) {
        let is_lost = |path: &Value| {
            path.as_str()
                .and_then(|path| path.strip_prefix('#'))
                .is_none_or(|path| path.starts_with('/') && !path.contains('%') && root.pointer(path).is_none())
        };
        if keywords.get("$ref").is_some_and(is_lost) {
            keywords.shift_remove("$ref");
        }
        // Draft 4 has a flag where later drafts have a bound.
        for (exclusive, inclusive) in [("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")] {
            if keywords.get(exclusive).is_some_and(|flag| flag == true)
                && let Some(bound) = keywords.shift_remove(inclusive)
            {
                keywords.insert(exclusive.into(), bound);
            }
        }
        if let Some(Value::String(pattern)) = keywords.get_mut("pattern") {
            *pattern = without_assertions(pattern);
        }
        let mut own = keywords.clone();
        own.shift_remove("$ref");
        for child in children(&mut own) {
            *child = true.into();
        }
        if self.compiles(own.clone().into()) {
            return;
        }
        // A wrong type is no limit of ours.
        let mut kept = Map::from_iter(own.shift_remove_entry("type"));
        for (keyword, value) in own {
            kept.insert(keyword.clone(), value);
            if !self.compiles(kept.clone().into()) {
                kept.shift_remove(&keyword);
                keywords.shift_remove(&keyword);
            }
        }
    }
}

/// A pattern without its look-aheads, look-behinds and word boundaries. It matches all that it did before.
fn without_assertions(pattern: &str) -> String {
    let mut kept = String::new();
    // The groups that are open inside an assertion, with that one.
    let mut depth = 0;
    let mut is_in_class = false;
    let mut rest = pattern;
    while let Some(first) = rest.chars().next() {
        let escaped = rest.chars().nth(1).filter(|_| first == '\\').map_or(0, char::len_utf8);
        let (piece, after) = rest.split_at(first.len_utf8() + escaped);
        let was_inside = depth > 0;
        match piece {
            "[" | "]" => is_in_class = piece == "[",
            _ if is_in_class => {}
            "(" if was_inside || ["?=", "?!", "?<=", "?<!"].iter().any(|sign| after.starts_with(sign)) => depth += 1,
            ")" if was_inside => depth -= 1,
            _ => {}
        }
        if !was_inside && depth == 0 && (is_in_class || !["\\b", "\\B"].contains(&piece)) {
            kept += piece;
        }
        rest = after;
    }
    kept
}
