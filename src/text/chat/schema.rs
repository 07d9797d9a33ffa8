//! Reads a tool's JSON Schema as plain alternatives, with references followed and `allOf` merged.

use serde_json::{Map, Value, json};

/// The nodes that may be copied. Beyond that a schema admits anything, as does one that cannot be understood.
const MAX_NODES: usize = 2_000_000;
const MAX_DEPTH: usize = 16;
const MAX_BRANCHES: usize = 1024;
/// Keywords that say nothing about a value, or that are resolved here.
const LEFT_OUT: [&str; 10] =
    ["description", "title", "default", "examples", "$defs", "definitions", "$ref", "allOf", "anyOf", "oneOf"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    String,
    Integer,
    Number,
    Boolean,
    Null,
    Array,
    Object,
}

impl Kind {
    pub const ALL: [Self; 7] =
        [Self::String, Self::Integer, Self::Number, Self::Boolean, Self::Null, Self::Array, Self::Object];

    pub fn name(self) -> &'static str {
        ["string", "integer", "number", "boolean", "null", "array", "object"][self as usize]
    }

    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(_) => Self::Boolean,
            Value::Number(number) if number.is_f64() => Self::Number,
            Value::Number(_) => Self::Integer,
            Value::String(_) => Self::String,
            Value::Array(_) => Self::Array,
            Value::Object(_) => Self::Object,
        }
    }
}

/// A schema without references or alternatives at its top.
#[derive(Debug, Clone, Default)]
pub struct Branch(pub Map<String, Value>);

impl Branch {
    pub fn get(&self, keyword: &str) -> &Value {
        self.0.get(keyword).unwrap_or(&Value::Null)
    }

    /// The values that it lists, if it admits no others.
    pub fn listed(&self) -> Option<Vec<&Value>> {
        let values = self.0.get("const").map(std::slice::from_ref).or(self.get("enum").as_array().map(Vec::as_slice));
        values.filter(|values| !values.is_empty()).map(|values| values.iter().collect())
    }

    fn stated_kinds(&self) -> Vec<Kind> {
        let stated = self.get("type");
        let names = stated.as_array().map_or(std::slice::from_ref(stated), Vec::as_slice);
        let is_stated = |kind: Kind| names.iter().any(|name| name == kind.name());
        Kind::ALL
            .into_iter()
            .filter(|&kind| is_stated(kind) || kind == Kind::Integer && is_stated(Kind::Number))
            .collect()
    }

    pub fn kinds(&self) -> Vec<Kind> {
        let mut kinds =
            self.listed().map_or_else(|| self.stated_kinds(), |all| all.into_iter().map(Kind::of).collect());
        if kinds.is_empty() {
            kinds = match (self.get("properties"), self.get("items")) {
                (Value::Object(_), _) => vec![Kind::Object],
                (_, Value::Object(_)) => vec![Kind::Array],
                _ => Kind::ALL.into(),
            };
        }
        Kind::ALL
            .into_iter()
            .filter(|kind| kinds.contains(kind) || *kind == Kind::Null && self.get("nullable") == true)
            .collect()
    }

    /// Its keys with their schemas, the required ones first, and how many those are.
    pub fn properties(&self) -> (Vec<(&str, &Value)>, usize) {
        let listed = self.get("properties");
        let mut seen = std::collections::HashSet::new();
        let required = self.get("required").as_array().into_iter().flatten().filter_map(Value::as_str);
        let mut keys: Vec<&str> = required.filter(|key| seen.insert(*key)).collect();
        let count = keys.len();
        let all = listed.as_object().into_iter().flatten().filter(|(_, schema)| **schema != false);
        keys.extend(all.map(|(key, _)| key.as_str()).filter(|key| seen.insert(key)));
        (keys.into_iter().map(|key| (key, &listed[key])).collect(), count)
    }

    /// The schema of keys that it does not list, if it admits any. One that lists keys and is silent about others admits
    /// none, or a model invents keys without end.
    pub fn others(&self) -> Option<&Value> {
        match self.get("additionalProperties") {
            _ if self.get("patternProperties").is_object() => Some(&Value::Null),
            Value::Bool(false) => None,
            Value::Null if self.get("properties").is_object() => None,
            schema => Some(schema),
        }
    }

    /// What both admit, as far as types and keys go. Of any other keyword the first counts.
    fn merged(&self, other: &Self) -> Option<Self> {
        let mut merged = self.0.clone();
        for (keyword, value) in &other.0 {
            match (keyword.as_str(), merged.get_mut(keyword), value) {
                (_, None, _) => _ = merged.insert(keyword.clone(), value.clone()),
                ("type", Some(own), _) => {
                    let theirs = other.stated_kinds();
                    let shared = self.stated_kinds().into_iter().filter(|kind| theirs.contains(kind));
                    *own = Some(shared.map(Kind::name).collect::<Vec<_>>()).filter(|names| !names.is_empty())?.into();
                }
                ("required", Some(Value::Array(own)), Value::Array(more)) => own.extend(more.iter().cloned()),
                ("properties", Some(Value::Object(own)), Value::Object(more)) => {
                    for (key, schema) in more {
                        let both = own.get(key).map_or(schema.clone(), |first| json!({"allOf": [first, schema]}));
                        own.insert(key.clone(), both);
                    }
                }
                _ => {}
            }
        }
        Some(Self(merged))
    }
}

fn nodes(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(nodes).sum::<usize>(),
        Value::Object(members) => 1 + members.values().map(nodes).sum::<usize>(),
        other => 1 + other.as_str().map_or(0, str::len) / 64,
    }
}

pub struct Resolver<'a> {
    /// What references point into.
    pub root: &'a Value,
    nodes_left: usize,
}

impl<'a> Resolver<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self { root, nodes_left: MAX_NODES }
    }

    /// Never none.
    pub fn branches(&mut self, schema: &Value) -> Vec<Branch> {
        self.resolve(schema, 0).filter(|branches| !branches.is_empty()).unwrap_or_else(|| vec![Branch::default()])
    }

    pub fn kinds(&mut self, schema: &Value) -> Vec<Kind> {
        self.branches(schema).iter().flat_map(Branch::kinds).collect()
    }

    /// The schema of an object's member, or of a list's items if there is no key.
    pub fn inner(&mut self, schema: &Value, key: Option<&str>) -> Value {
        let inner = |branch: &Branch| match key {
            Some(key) => branch.get("properties").get(key).or(branch.others()).cloned(),
            None => Some(branch.get("items").clone()),
        };
        let outer = if key.is_some() { Kind::Object } else { Kind::Array };
        let branches = self.branches(schema);
        json!({"anyOf": branches.iter().filter(|own| own.kinds().contains(&outer)).filter_map(inner).collect::<Value>()})
    }

    fn spend<'v>(&mut self, values: impl Iterator<Item = &'v Value>) -> Option<()> {
        self.nodes_left = self.nodes_left.saturating_sub(1 + values.map(nodes).sum::<usize>());
        (self.nodes_left > 0).then_some(())
    }

    fn resolve(&mut self, schema: &Value, depth: usize) -> Option<Vec<Branch>> {
        let Some(keywords) = schema.as_object().filter(|_| depth < MAX_DEPTH) else {
            return Some(vec![Branch::default()]);
        };
        let own = keywords.iter().filter(|(keyword, _)| !LEFT_OUT.contains(&keyword.as_str()));
        self.spend(own.clone().map(|(_, value)| value))?;
        let mut branches = vec![Branch(own.map(|(keyword, value)| (keyword.clone(), value.clone())).collect())];

        let list = |keyword: &str| schema[keyword].as_array().map_or(&[][..], Vec::as_slice);
        let target = schema["$ref"].as_str().and_then(|path| self.root.pointer(path.strip_prefix('#')?));
        let each = list("allOf").iter().chain(target).map(std::slice::from_ref);
        for choices in each.chain([list("anyOf"), list("oneOf")]).filter(|choices| !choices.is_empty()) {
            let mut next = Vec::new();
            for choice in choices {
                for other in self.resolve(choice, depth + 1)? {
                    for branch in &branches {
                        self.spend(branch.0.values().chain(other.0.values()))?;
                        next.extend(branch.merged(&other));
                    }
                }
            }
            branches = Some(next).filter(|next| next.len() <= MAX_BRANCHES)?;
        }
        Some(branches)
    }
}
