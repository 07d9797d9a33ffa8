//! PTX names a new register for almost every result. Sharing slots keeps a warp's register file in the CPU's cache.

use super::Kernel;
use crate::warp::{Flow, Slot, ZERO};

#[derive(Clone, Copy)]
struct Life {
    block: usize,
    last: usize,
    /// Written before it is read, and used in one basic block only.
    temporary: bool,
}

pub fn share_slots(kernel: &mut Kernel) {
    let lives = lives(kernel);
    let mut renamed = vec![ZERO; kernel.slots];
    let mut slots: Slot = 0;
    let mut fresh = || {
        slots += 1;
        slots
    };
    let mut free = Vec::new();
    for (at, instruction) in kernel.code.iter_mut().enumerate() {
        let mut ending = Vec::new();
        for slot in instruction.slots.iter_mut().chain([&mut instruction.guard]).filter(|slot| **slot != ZERO) {
            let Some(life) = lives[usize::from(*slot)] else { continue };
            let new = &mut renamed[usize::from(*slot)];
            if *new == ZERO {
                *new = if life.temporary { free.pop().unwrap_or_else(&mut fresh) } else { fresh() };
            }
            if life.temporary && life.last == at && !ending.contains(new) {
                ending.push(*new);
            }
            *slot = *new;
        }
        free.append(&mut ending);
    }
    kernel.presets.retain(|&(slot, _)| slot == ZERO || renamed[usize::from(slot)] != ZERO);
    for (slot, _) in &mut kernel.presets {
        *slot = renamed[usize::from(*slot)];
    }
    kernel.slots = usize::from(slots) + 1;
}

fn lives(kernel: &Kernel) -> Vec<Option<Life>> {
    let mut starts_block = vec![false; kernel.code.len()];
    for instruction in kernel.code.iter().filter(|instruction| instruction.flow == Flow::Branch) {
        starts_block[instruction.immediate as usize] = true;
    }
    let mut lives = vec![None; kernel.slots];
    let mut block = 0;
    for (at, instruction) in kernel.code.iter().enumerate() {
        block += usize::from(starts_block[at]);
        let (targets, sources) = instruction.slots.split_at(instruction.targets.into());
        let reads = sources.iter().chain([&instruction.guard]).map(|slot| (slot, false));
        for (&slot, temporary) in reads.chain(targets.iter().map(|slot| (slot, instruction.guard == ZERO))) {
            let life = lives[usize::from(slot)].get_or_insert(Life { block, last: at, temporary });
            life.temporary &= life.block == block;
            // A product goes on using its registers.
            life.temporary &= instruction.flow != Flow::Product;
            life.last = at;
        }
    }
    lives
}
