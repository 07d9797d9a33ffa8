//! Shuffles, votes and the warp barrier. Only the mask of all 32 lanes is modelled.

use super::{handler, sources};
use crate::ptx::{Builder, Operand, Width};
use crate::warp::{ALL_LANES, Flow, Handler, Instruction, Machine, Slot, each_lane};
use crate::{Fault, fault};

#[inline(always)]
fn whole_warp(machine: &Machine, members: Slot) -> Result<(), Fault> {
    if machine.get(members).iter().fold(ALL_LANES, |all, mask| all & mask) != ALL_LANES {
        fault!("a member mask of part of a warp is not modelled");
    }
    Ok(())
}

/// Slots: the result, whether the source lane was in range, the value, the lane argument, the clamp, the members.
/// `pick` maps a lane, its argument and its segment's mask to the source lane. Only `up` clamps from below.
#[inline(always)]
fn shuffle(machine: &mut Machine, i: &Instruction, up: bool, pick: impl Fn(i32, i32, i32) -> i32) -> Result<(), Fault> {
    whole_warp(machine, i.slots[5])?;
    let values = machine.get(i.slots[2]);
    let arguments = machine.get(i.slots[3]);
    let clamps = machine.get(i.slots[4]);
    let mut from = [0; 32];
    let mut valid = [0; 32];
    for lane in 0..32 {
        let me = lane as i32;
        let segment = (clamps[lane] >> 8) as i32 & 31;
        let clamp = clamps[lane] as i32 & 31;
        let source = pick(me, arguments[lane] as i32 & 31, segment);
        let limit = (me & segment) | (clamp & !segment);
        let in_range = if up { source >= limit } else { source <= limit };
        (from[lane], valid[lane]) = if in_range { (source, u32::MAX) } else { (me, 0) };
    }
    let result = each_lane(|lane| values[from[lane] as usize % 32]);
    machine.set(i.slots[0], ALL_LANES, &result);
    machine.set(i.slots[1], ALL_LANES, &valid);
    Ok(())
}

/// Slots: the result, the value, the members.
fn broadcast(machine: &mut Machine, instruction: &Instruction, result: u32) -> Result<(), Fault> {
    whole_warp(machine, instruction.slots[2])?;
    machine.set(instruction.slots[0], ALL_LANES, &[result; 32]);
    Ok(())
}

pub fn decode<'a>(builder: &mut Builder<'a>, opcode: &str, operands: &[Operand<'a>]) -> Result<bool, Fault> {
    use Operand::{List, Word};
    match operands {
        [Word(members)] if opcode == "bar.warp.sync" => {
            let run: Handler = |machine, instruction, _| {
                machine.shared.sync_warp();
                whole_warp(machine, instruction.slots[0])
            };
            let members = builder.source(members, Width::B32)?;
            builder.emit(run, Flow::Collective, &[], &members, 0);
        }
        [results, Word(value), Word(argument), Word(clamp), Word(members)] => {
            let run = match opcode {
                "shfl.sync.bfly.b32" => handler!(|m, i, _mask| shuffle(m, i, false, |lane, by, _| lane ^ by)),
                "shfl.sync.down.b32" => handler!(|m, i, _mask| shuffle(m, i, false, |lane, by, _| lane + by)),
                "shfl.sync.up.b32" => handler!(|m, i, _mask| shuffle(m, i, true, |lane, by, _| lane - by)),
                "shfl.sync.idx.b32" => handler!(|m, i, _mask| {
                    shuffle(m, i, false, |lane, index, segment| (lane & segment) | (index & !segment))
                }),
                _ => return Ok(false),
            };
            let (result, valid) = match results {
                Word(result) => (*result, "_"),
                List(both) if both.len() == 2 => (both[0], both[1]),
                _ => return Ok(false),
            };
            let targets = [builder.target(result, Width::B32)?[0], builder.target(valid, Width::Predicate)?[0]];
            let sources = sources(builder, &[value, argument, clamp, members], Width::B32)?;
            builder.emit(run, Flow::Collective, &targets, &sources, 0);
        }
        [Word(result), Word(value), Word(members)] => {
            let (run, widths): (Handler, _) = match opcode {
                "vote.sync.ballot.b32" => {
                    (|m, i, _| broadcast(m, i, m.ballot(i.slots[1])), [Width::B32, Width::Predicate])
                }
                "redux.sync.add.s32" | "redux.sync.add.u32" => (
                    |m, i, _| broadcast(m, i, m.get(i.slots[1]).iter().copied().fold(0, u32::wrapping_add)),
                    [Width::B32; 2],
                ),
                "redux.sync.max.u32" => {
                    (|m, i, _| broadcast(m, i, m.get(i.slots[1]).iter().copied().fold(0, u32::max)), [Width::B32; 2])
                }
                "redux.sync.min.u32" => {
                    (|m, i, _| broadcast(m, i, m.get(i.slots[1]).iter().copied().fold(!0, u32::min)), [Width::B32; 2])
                }
                _ => return Ok(false),
            };
            let target = builder.target(result, widths[0])?;
            let sources = [builder.source(value, widths[1])?[0], builder.source(members, Width::B32)?[0]];
            builder.emit(run, Flow::Collective, &target[..1], &sources, 0);
        }
        _ => return Ok(false),
    }
    Ok(true)
}
