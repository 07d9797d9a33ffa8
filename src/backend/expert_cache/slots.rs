//! Which expert each slot of a pool holds, and which gives way next.

use std::cmp::Reverse;
use std::collections::HashMap;

/// A layer, counted among those that are cached, and one of its experts.
pub type ExpertId = (usize, usize);

/// The least gives way first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Worth {
    Empty,
    /// Sent for a prompt, which passes through every expert in a circle. The newest gives way, so that a prompt churns
    /// two layers' slots, and its next step and the replies find the rest.
    Passing(Reverse<u64>),
    /// Chosen by a short step at this turn.
    Used(u64),
}

#[derive(Clone)]
struct Slot {
    expert: Option<ExpertId>,
    worth: Worth,
    /// The last turn in which the GPU may read it.
    held: u64,
    /// The batch of transfers that fills it.
    batch: u64,
}

/// Slots are numbered from 1.
pub struct Slots {
    slots: Vec<Slot>,
    by_expert: HashMap<ExpertId, usize>,
    /// Counts the layers that have been routed. The GPU has finished with all but the last.
    turn: u64,
}

impl Slots {
    pub fn new(count: usize) -> Self {
        let empty = Slot { expert: None, worth: Worth::Empty, held: 0, batch: 0 };
        Self { slots: vec![empty; count], by_expert: HashMap::new(), turn: 1 }
    }

    /// Lets go of all that is held, once the GPU has finished with it.
    pub fn next_turn(&mut self) {
        self.turn += 1;
    }

    /// An expert's slot and the batch that fills it. It keeps the slot for this turn, and if `is_used` as long as it can.
    pub fn hold(&mut self, expert: ExpertId, is_used: bool) -> Option<(usize, u64)> {
        let index = *self.by_expert.get(&expert)?;
        let slot = &mut self.slots[index];
        slot.held = self.turn;
        if is_used {
            slot.worth = Worth::Used(self.turn);
        }
        Some((index + 1, slot.batch))
    }

    /// Gives slots to as many of the first of these experts as there are slots that are not held.
    pub fn claim(&mut self, experts: &[ExpertId], batch: u64, is_used: bool) -> Vec<usize> {
        if experts.is_empty() {
            return Vec::new();
        }
        let mut free: Vec<usize> = (0..self.slots.len()).filter(|&index| self.slots[index].held != self.turn).collect();
        if experts.len() < free.len() {
            free.select_nth_unstable_by_key(experts.len(), |&index| (self.slots[index].worth, index));
            free.truncate(experts.len());
        }
        let worth = if is_used { Worth::Used(self.turn) } else { Worth::Passing(Reverse(batch)) };
        for (&index, &expert) in free.iter().zip(experts) {
            let filled = Slot { expert: Some(expert), worth, held: self.turn, batch };
            if let Some(evicted) = std::mem::replace(&mut self.slots[index], filled).expert {
                self.by_expert.remove(&evicted);
            }
            self.by_expert.insert(expert, index);
        }
        free.into_iter().map(|index| index + 1).collect()
    }

    /// After a failed transfer, nothing is known of what the slots hold.
    pub fn forget(&mut self) {
        self.by_expert.clear();
        for slot in &mut self.slots {
            slot.expert = None;
            slot.worth = Worth::Empty;
        }
    }
}
