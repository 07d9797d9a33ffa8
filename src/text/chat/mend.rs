//! Rewrites a tool's schema for a template that trips on it. The model is shown the rewritten one; calls are still held
//! to the client's own.

use serde_json::{Map, Value, json};

use super::Tool;

/// Each gives up a little more than those before it.
const STEPS: [fn(&mut Map<String, Value>); 4] = [
    |schema| spell(schema.get_mut("default")),
    |schema| {
        for value in schema.get_mut("enum").and_then(Value::as_array_mut).into_iter().flatten() {
            spell(Some(value));
        }
        spell(schema.get_mut("description"));
        schema.entry("description").or_insert("".into());
    },
    |schema| {
        let first = schema.get("type").map(|kind| kind.get(0).unwrap_or(kind).clone());
        let kind = first.filter(Value::is_string).unwrap_or("string".into());
        if kind == "array" && !schema.get("items").is_some_and(Value::is_object) {
            schema.insert("items".into(), json!({}));
        }
        if kind == "object" {
            schema.entry("properties").or_insert(json!({}));
            schema.entry("required").or_insert(json!([]));
        }
        schema.insert("type".into(), kind);
    },
    |schema| {
        if schema["type"] == "object"
            && !schema.get("additionalProperties").is_some_and(|others| others["type"].is_string())
        {
            schema.insert("additionalProperties".into(), json!({"type": "string"}));
        }
    },
];

/// Templates join such values to strings, which fails on any other type.
fn spell(value: Option<&mut Value>) {
    if let Some(value) = value.filter(|value| !value.is_string()) {
        *value = value.to_string().into();
    }
}

fn apply(schema: &mut Value, step: fn(&mut Map<String, Value>)) {
    if *schema == true {
        *schema = json!({});
    }
    let Value::Object(keywords) = schema else { return };
    step(keywords);
    for (keyword, value) in keywords {
        let inner: Vec<&mut Value> = match (keyword.as_str(), value) {
            ("properties" | "$defs" | "definitions", Value::Object(schemas)) => schemas.values_mut().collect(),
            ("anyOf" | "oneOf" | "allOf" | "prefixItems" | "items", Value::Array(schemas)) => {
                schemas.iter_mut().collect()
            }
            ("items", schema) => vec![schema],
            _ => Vec::new(),
        };
        for schema in inner {
            apply(schema, step);
        }
    }
}

/// The tool with the least change after which it `renders`. At worst its schema moves into its description.
pub fn mend(tool: &Tool, renders: impl Fn(&Tool) -> bool) -> Tool {
    let mut mended = tool.clone();
    let mut steps = STEPS.into_iter();
    while !renders(&mended) {
        let Some(step) = steps.next() else {
            let description = format!("{}\nIts arguments, as a JSON Schema: {}", tool.description, tool.parameters);
            return Tool {
                description,
                parameters: json!({"type": "object", "properties": {}, "required": []}),
                ..mended
            };
        };
        apply(&mut mended.parameters, step);
    }
    mended
}
