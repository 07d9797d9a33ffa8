//! Mutates JSON as a tree, since changed bytes seldom get past its parser.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::sample::Params;

/// The names of fields and their values: those of the samplers, and every word that the server's source quotes.
static WORDS: LazyLock<Vec<String>> = LazyLock::new(|| {
    fn quoted(path: &Path, words: &mut BTreeSet<String>) {
        if let Ok(entries) = fs::read_dir(path) {
            for entry in entries.flatten() {
                quoted(&entry.path(), words);
            }
            return;
        }
        let is_word = |text: &&str| text.bytes().all(|byte| byte.is_ascii_alphabetic() || b"_$".contains(&byte));
        words.extend(fs::read_to_string(path).unwrap_or_default().split('"').filter(is_word).map(String::from));
    }
    let mut words = json!(Params::default()).as_object().unwrap().keys().cloned().collect();
    for part in ["src/server", "src/sample"] {
        quoted(&Path::new(env!("CARGO_MANIFEST_DIR")).join(part), &mut words);
    }
    words.into_iter().collect()
});

fn word(rng: &mut Rng) -> String {
    WORDS[rng.usize(..WORDS.len())].clone()
}

fn any(rng: &mut Rng) -> Value {
    let edges =
        json!([-1, -2, 767, 768, i32::MAX, i32::MIN, u32::MAX, i64::MAX, u64::MAX, 0.5, 1e-40, 3e38, -3e38, 1e300]);
    match rng.u8(..12) {
        0 => json!([null, [], {}, "", "é\n\0", "<|im_end|>", "<__media__>"])[rng.usize(..7)].clone(),
        1 | 2 => rng.bool().into(),
        3 | 4 => rng.u8(..4).into(),
        5..8 => edges[rng.usize(..edges.as_array().unwrap().len())].clone(),
        8 | 9 => word(rng).into(),
        10 => json!([any(rng)]),
        _ => json!({word(rng): any(rng)}),
    }
}

fn change(value: &mut Value, rng: &mut Rng) {
    let count = value.as_object().map(|map| map.len()).or(value.as_array().map(Vec::len)).unwrap_or(0);
    let at = rng.usize(..count.max(1));
    match (value, rng.u8(..8)) {
        (Value::Object(map), 0..4) if count > 0 => change(map.values_mut().nth(at).unwrap(), rng),
        (Value::Object(map), 4) if count > 0 => drop(map.remove(&map.keys().nth(at).unwrap().clone())),
        (Value::Object(map), _) => drop(map.insert(word(rng), any(rng))),
        (Value::Array(items), 0..4) if count > 0 => change(&mut items[at], rng),
        (Value::Array(items), 4) if count > 0 => drop(items.remove(at)),
        (Value::Array(items), 5) if count > 0 => items.push(items[at].clone()),
        (Value::Array(items), 6) => items.push(any(rng)),
        (value, _) => *value = any(rng),
    }
}

/// A variation of an input, if that is one byte and then a JSON object.
pub fn mutate_json(data: &[u8], seed: u64) -> Option<Vec<u8>> {
    let (&first, text) = data.split_first()?;
    let mut value = Value::Object(serde_json::from_slice(text).ok()?);
    let mut rng = Rng::with_seed(seed);
    for _ in 0..rng.u8(1..4) {
        change(&mut value, &mut rng);
    }
    Some([&[first], value.to_string().as_bytes()].concat())
}
