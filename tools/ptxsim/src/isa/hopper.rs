//! What came with compute capability 9.0: the instructions of dependent launch, and `wgmma` with A in registers.

use super::memory::item;
use super::tensor::product_f16;
use super::{handler, sources, targets};
use crate::products::{Slice, read_columns};
use crate::ptx::{Builder, Operand, Target, Width, literal};
use crate::warp::{ALL_LANES, Flow, Handler, Instruction, Machine, Row, each_lane};
use crate::{Fault, fault};

/// Where columns `8 * index` to `8 * index + 7` of B are: lane `8h + n` has half h of column n's 16 values of k.
/// Of the layouts that a descriptor can name, only that with a swizzle of 128 bytes is modelled.
fn column_addresses(descriptor: u64, index: u32) -> Result<Row, Fault> {
    const FIELD: u64 = 0x3FFF;
    let start = 16 * (descriptor & FIELD) as u32;
    let stride = 16 * (descriptor >> 32 & FIELD) as u32;
    if descriptor & !(FIELD | FIELD << 32) != 1 << 62 | 1 << 16 {
        fault!("the layout of the descriptor {descriptor:#018x} is not modelled");
    }
    if start % 1024 >= 128 || !start.is_multiple_of(32) || !stride.is_multiple_of(1024) {
        fault!("a matrix at {start} with a stride of {stride} is misaligned for its swizzle");
    }
    Ok(each_lane(|lane| {
        let plain = start + index * stride + lane as u32 % 8 * 128 + lane as u32 / 8 % 2 * 16;
        plain ^ (plain / 128 % 8 * 16)
    }))
}

/// The slots are those of an `mma`, with the descriptor in place of B. The immediate says which 8 columns these are.
#[inline(always)]
fn multiply(machine: &mut Machine, instruction: &Instruction) -> Result<(), Fault> {
    let slots = &instruction.slots;
    let halves = [machine.get(slots[8]), machine.get(slots[9])];
    if halves.iter().any(|half| **half != [half[0]; 32]) {
        fault!("the lanes give a wgmma different descriptors");
    }
    let descriptor = u64::from(halves[0][0]) | u64::from(halves[1][0]) << 32;
    let addresses = column_addresses(descriptor, instruction.immediate as u32)?;
    let b = read_columns(&mut machine.shared, &addresses)?;
    let fragments = [&b[..8], &b[8..]].map(|half| each_lane(|lane| item::<4>(half.as_flattened(), lane)));
    let sums = std::array::from_fn(|index| slots[index]);
    let a = std::array::from_fn(|index| slots[4 + index]);
    let results =
        product_f16((a.map(|slot| machine.get(slot)), fragments.each_ref(), sums.map(|slot| machine.get(slot))));
    for (slot, result) in sums.into_iter().zip(&results) {
        machine.set(slot, ALL_LANES, result);
    }
    if let Some(counts) = &mut machine.counts {
        counts.mma += 1;
    }
    machine.products.start(Slice { sums, a, addresses, b })
}

fn decode_products<'a>(builder: &mut Builder<'a>, opcode: &str, operands: &[Operand<'a>]) -> Result<bool, Fault> {
    use Operand::{List, Word};
    let (run, immediate): (Handler, _) = match (opcode, operands) {
        // The sums are added to, and neither matrix is negated or transposed.
        (_, [List(sums), List(a), Word(descriptor), Word("1"), Word("1"), Word("1"), Word("0")]) => {
            let shape = format!("wgmma.mma_async.sync.aligned.m64n{}k16.f32.f16.f16", 2 * sums.len());
            if opcode != shape || !sums.len().is_multiple_of(4) || a.len() != 4 {
                return Ok(false);
            }
            let operands = [&sources(builder, a, Width::B32)?[..], &builder.source(descriptor, Width::B64)?].concat();
            for (index, sums) in targets(builder, sums, Width::B32)?.chunks(4).enumerate() {
                let run = handler!(|machine, instruction, _mask| multiply(machine, instruction));
                builder.emit(run, Flow::Product, sums, &[&operands, sums].concat(), index as i32);
            }
            return Ok(true);
        }
        ("wgmma.fence.sync.aligned", []) => {
            let run: Handler = |machine, _, _| {
                machine.products.fence();
                Ok(())
            };
            (run, 0)
        }
        ("wgmma.commit_group.sync.aligned", []) => {
            let run: Handler = |machine, _, _| {
                machine.products.commit();
                Ok(())
            };
            (run, 0)
        }
        ("wgmma.wait_group.sync.aligned", [Word(keep)]) => {
            let Some(keep) = literal(keep) else { return Ok(false) };
            (|machine, i, _| machine.products.wait(&mut machine.shared, i.immediate as u32), keep as i32)
        }
        _ => return Ok(false),
    };
    builder.emit(run, Flow::Collective, &[], &[], immediate);
    Ok(true)
}

pub fn decode<'a>(builder: &mut Builder<'a>, opcode: &str, operands: &[Operand<'a>]) -> Result<bool, Fault> {
    if opcode.starts_with("wgmma.") {
        if builder.target != Target::Sm90a {
            fault!("`{opcode}` needs the target sm_90a");
        }
        builder.kernel.has_products = true;
        return decode_products(builder, opcode, operands);
    }
    let (run, flow): (Handler, _) = match (opcode, operands) {
        ("griddepcontrol.wait", []) => {
            let run: Handler = |machine, _, mask| {
                if let Some(dependency) = &mut machine.dependency {
                    dependency.waited |= mask;
                }
                Ok(())
            };
            (run, Flow::Next)
        }
        // The next launch is always taken to have started as early as it can.
        ("griddepcontrol.launch_dependents", []) => (|_, _, _| Ok(()), Flow::Next),
        ("fence.proxy.async.shared::cta", []) => {
            let run: Handler = |machine, _, _| {
                machine.shared.fence_proxy();
                Ok(())
            };
            (run, Flow::Collective)
        }
        _ => return Ok(false),
    };
    if builder.target == Target::Sm80 {
        fault!("`{opcode}` needs the target sm_90");
    }
    builder.emit(run, flow, &[], &[], 0);
    Ok(true)
}
