//! Recent responses, for `previous_response_id` and `item_reference`. They are kept in memory only.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde_json::Value;

const MAX_RESPONSES: usize = 1024;
/// Of all responses, each with its whole history. Items that two of them share count for both.
pub const MAX_BYTES: usize = 64 << 20;
/// What an item takes besides its text.
const ITEM_OVERHEAD: usize = 48;

/// As JSON text, which takes far less room than a tree.
pub type Item = Arc<str>;

/// What a response is a reply to.
pub struct Items {
    pub earlier: Vec<Item>,
    pub own: Vec<Item>,
}

struct Stored {
    id: String,
    /// Its input, and then its output.
    items: Vec<Item>,
    output_ids: Vec<String>,
    bytes: usize,
}

/// The least recently used first.
#[derive(Default)]
pub struct ResponseStore(Mutex<VecDeque<Stored>>);

impl ResponseStore {
    fn lock(&self) -> MutexGuard<'_, VecDeque<Stored>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns whether it is kept, which one that alone exceeds the bound is not.
    pub(super) fn insert(&self, id: &str, input: Items, output: &[Value]) -> bool {
        let written = output.iter().map(|item| Item::from(item.to_string()));
        let items: Vec<Item> = input.earlier.into_iter().chain(input.own).chain(written).collect();
        let bytes = items.iter().map(|item| item.len() + ITEM_OVERHEAD).sum();
        if bytes > MAX_BYTES {
            return false;
        }
        let output_ids = output.iter().map(|item| item["id"].as_str().unwrap_or_default().into()).collect();
        let mut all = self.lock();
        all.push_back(Stored { id: id.into(), items, output_ids, bytes });
        let mut total: usize = all.iter().map(|stored| stored.bytes).sum();
        while total > MAX_BYTES || all.len() > MAX_RESPONSES {
            total -= all.pop_front().map_or(0, |oldest| oldest.bytes);
        }
        true
    }

    /// What `read` finds in the latest response in which it finds anything. That response counts as used.
    fn find<T>(&self, read: impl Fn(&Stored) -> Option<T>) -> Option<T> {
        let mut all = self.lock();
        let (index, found) = all.iter().enumerate().rev().find_map(|(index, stored)| Some((index, read(stored)?)))?;
        let used = all.remove(index)?;
        all.push_back(used);
        Some(found)
    }

    /// A response's input and output.
    pub(super) fn history(&self, id: &str) -> Option<Vec<Item>> {
        self.find(|stored| (stored.id == id).then(|| stored.items.clone()))
    }

    /// An item of a response's output.
    pub(super) fn item(&self, id: &str) -> Option<Item> {
        self.find(|stored| {
            let from_end = stored.output_ids.iter().rev().position(|own| own == id)?;
            stored.items.iter().nth_back(from_end).cloned()
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn insert(store: &ResponseStore, id: usize, input: &Item) -> bool {
        let input = Items { earlier: Vec::new(), own: vec![input.clone()] };
        store.insert(&id.to_string(), input, &[json!({"id": format!("item{id}")})])
    }

    #[test]
    fn the_least_recently_used_give_way_to_both_bounds() {
        for (input, room) in [(Item::from("1"), MAX_RESPONSES), ("1".repeat(MAX_BYTES / 4).into(), 3)] {
            let store = ResponseStore::default();
            for id in 0..=room {
                assert!(insert(&store, id, &input));
                assert_eq!(store.item("item0").as_deref(), Some(r#"{"id":"item0"}"#));
            }
            assert_eq!([0, 1, 2].map(|id| store.history(&id.to_string()).is_some()), [true, false, true]);
            assert!(!insert(&store, 0, &"1".repeat(MAX_BYTES).into()));
            assert_eq!(store.lock().len(), room);
        }
    }
}
