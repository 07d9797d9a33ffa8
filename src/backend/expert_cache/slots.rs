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

impl Slot {
    /// The layer of the expert that it keeps for short steps.
    fn used_by(&self) -> Option<usize> {
        self.expert.filter(|_| matches!(self.worth, Worth::Used(_))).map(|(layer, _)| layer)
    }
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

    /// Gives slots to as many of the first of one layer's experts as there are slots that are not held.
    pub fn claim(&mut self, experts: &[ExpertId], batch: u64, is_used: bool) -> Vec<usize> {
        if experts.is_empty() {
            return Vec::new();
        }
        let mut free: Vec<usize> = (0..self.slots.len()).filter(|&index| self.slots[index].held != self.turn).collect();
        if experts.len() < free.len() {
            let is_spared = self.spared_layers(experts, is_used);
            free.select_nth_unstable_by_key(experts.len(), |&index| {
                let slot = &self.slots[index];
                (slot.used_by().is_some_and(|layer| is_spared[layer]), slot.worth, index)
            });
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

    /// The layers whose slots give way last to these experts: those that have no more than an even share. Layers take
    /// turns, so the oldest slot of all is often one that the next layer is about to choose.
    fn spared_layers(&self, experts: &[ExpertId], is_used: bool) -> Vec<bool> {
        let own = experts[0].0;
        let mut counts = vec![0; own + 1];
        for layer in self.slots.iter().filter_map(Slot::used_by) {
            counts.resize(counts.len().max(layer + 1), 0);
            counts[layer] += 1;
        }
        counts[own] += experts.len();
        let share = self.slots.len().div_ceil(counts.iter().filter(|&&count| count > 0).count());
        let mut is_spared: Vec<bool> = counts.iter().map(|&count| is_used && count <= share).collect();
        is_spared[own] &= counts[own] < share;
        is_spared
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
