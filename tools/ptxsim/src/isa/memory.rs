//! Loads, stores, integer atomics and `cp.async`. Float atomics are refused: their order changes the result.

use std::sync::atomic::{AtomicU32, Ordering, fence};

use super::{arithmetic, handler};
use crate::dependency::Access;
use crate::ptx::{Builder, Operand, Width, literal};
use crate::warp::{Flow, Handler, Instruction, Machine, Row, Slot, ZERO, each_lane, lanes};
use crate::{Fault, fault};

const GLOBAL: u8 = 0;
const SHARED: u8 = 1;
const PARAM: u8 = 2;
/// Global memory, by `st.relaxed.gpu`, with which several blocks may store to one place.
const COMMON: u8 = 3;

/// Each lane's address in global memory, whose base is in the slots from `at`.
#[inline(always)]
fn global_addresses(machine: &Machine, instruction: &Instruction, at: usize) -> [u64; 32] {
    let low = machine.get(instruction.slots[at]);
    let high = machine.get(instruction.slots[at + 1]);
    let offset = i64::from(instruction.immediate);
    each_lane(|lane| (u64::from(low[lane]) | (u64::from(high[lane]) << 32)).wrapping_add_signed(offset))
}

/// Checks and counts an access to global memory.
#[inline(always)]
fn global_pointers(
    machine: &mut Machine,
    instruction: &Instruction,
    at: usize,
    mask: u32,
    (bytes, write): (usize, bool),
) -> Result<[*mut u8; 32], Fault> {
    let addresses = global_addresses(machine, instruction, at);
    let pointers = machine.global.locate(&addresses, mask, bytes)?;
    if let Some(dependency) = &machine.dependency {
        let load = if instruction.is_read_only { Access::ReadOnlyLoad } else { Access::Load };
        dependency.check(&addresses, mask, if write { Access::Store } else { load })?;
    }
    if let Some(counts) = &mut machine.counts {
        counts.global(&addresses, mask, bytes, write);
    }
    Ok(pointers)
}

/// Checks and counts an access to shared memory.
#[inline(always)]
pub fn shared_addresses(machine: &mut Machine, base: Slot, offset: i32, mask: u32, bytes: usize) -> Result<Row, Fault> {
    let base = machine.get(base);
    let addresses = each_lane(|lane| base[lane].wrapping_add_signed(offset));
    machine.shared.check(&addresses, mask, bytes)?;
    if let Some(counts) = &mut machine.counts {
        counts.shared(&addresses, mask, bytes);
    }
    Ok(addresses)
}

/// The `index`th item of `ITEM` bytes, extended with zeros.
#[inline(always)]
pub fn item<const ITEM: usize>(bytes: &[u8], index: usize) -> u32 {
    let mut word = [0; 4];
    word[..ITEM].copy_from_slice(&bytes[index * ITEM..][..ITEM]);
    u32::from_le_bytes(word)
}

/// Loads `BYTES` bytes a lane into registers of `ITEM` bytes each. The address follows the targets.
#[inline(always)]
fn load<const SPACE: u8, const ITEM: usize, const BYTES: usize>(
    machine: &mut Machine,
    instruction: &Instruction,
    mask: u32,
) -> Result<(), Fault> {
    let count = BYTES / ITEM;
    let pointers = if SPACE == GLOBAL {
        let pointers = global_pointers(machine, instruction, count, mask, (BYTES, false))?;
        each_lane(|lane| pointers[lane].cast_const())
    } else {
        let addresses = shared_addresses(machine, instruction.slots[count], instruction.immediate, mask, BYTES)?;
        machine.shared.load::<BYTES>(&addresses, mask)?
    };
    let inverted = if SPACE == GLOBAL { u32::MAX >> (32 - 8 * ITEM) } else { 0 };
    for index in 0..count {
        // SAFETY: either way, every lane's pointer is to `BYTES` bytes.
        let bytes = |lane: usize| unsafe { pointers[lane].add(index * ITEM).cast::<[u8; ITEM]>().read() };
        machine.set(instruction.slots[index], mask, &each_lane(|lane| item::<ITEM>(&bytes(lane), 0) ^ inverted));
    }
    Ok(())
}

/// As `load`. All lanes must read the same parameter.
#[inline(always)]
fn load_parameter<const SPACE: u8, const ITEM: usize, const BYTES: usize>(
    machine: &mut Machine,
    instruction: &Instruction,
    mask: u32,
) -> Result<(), Fault> {
    let bases = machine.get(instruction.slots[BYTES / ITEM]);
    let base = bases[mask.trailing_zeros() as usize % 32];
    if (0..32).fold(0, |differ, lane| differ | (u32::from(bases[lane] != base) << lane)) & mask != 0 {
        fault!("lanes that read different parameters are not modelled");
    }
    let address = base.wrapping_add_signed(instruction.immediate) as usize;
    let Some(bytes) = machine.parameters.get(address..address + BYTES).filter(|_| address.is_multiple_of(BYTES)) else {
        fault!("{BYTES} bytes at {address} are misaligned or out of bounds of the parameters")
    };
    for index in 0..BYTES / ITEM {
        machine.set(instruction.slots[index], mask, &[item::<ITEM>(bytes, index); 32]);
    }
    Ok(())
}

/// The address follows the values.
#[inline(always)]
fn store<const SPACE: u8, const ITEM: usize, const BYTES: usize>(
    machine: &mut Machine,
    instruction: &Instruction,
    mask: u32,
) -> Result<(), Fault> {
    let count = BYTES / ITEM;
    let mut values = [[0_u8; BYTES]; 32];
    for index in 0..count {
        for (value, word) in values.iter_mut().zip(machine.get(instruction.slots[index])) {
            value[index * ITEM..][..ITEM].copy_from_slice(&word.to_le_bytes()[..ITEM]);
        }
    }
    if SPACE != SHARED {
        let pointers = global_pointers(machine, instruction, count, mask, (BYTES, true))?;
        let addresses = global_addresses(machine, instruction, count);
        if SPACE == COMMON {
            for lane in lanes(mask) {
                machine.writes.add_common(addresses[lane], &values[lane]);
            }
        } else {
            machine.writes.add(&addresses, mask, BYTES);
        }
        for byte in values.as_flattened_mut().iter_mut() {
            *byte = !*byte;
        }
        for lane in lanes(mask) {
            // SAFETY: `locate` has checked the range.
            unsafe { pointers[lane].cast::<[u8; BYTES]>().write(values[lane]) };
        }
    } else {
        let addresses = shared_addresses(machine, instruction.slots[count], instruction.immediate, mask, BYTES)?;
        for lane in lanes(mask) {
            machine.shared.store(addresses[lane], lane, values[lane])?;
        }
    }
    Ok(())
}

macro_rules! by_shape {
    ($access:ident, $space:ident, $shape:expr) => {
        by_shape!($access, $space, $shape, (1, 1), (1, 2), (1, 4), (2, 2), (2, 4), (2, 8), (4, 4), (4, 8), (4, 16))
    };
    ($access:ident, $space:ident, $shape:expr, $(($item:literal, $bytes:literal)),*) => {
        match $shape {
            $(($item, $bytes) => handler!(|machine, instruction, mask| {
                $access::<$space, $item, $bytes>(machine, instruction, mask)
            }),)*
            _ => return Ok(false),
        }
    };
}

/// Cache hints, which change no value.
const HINTS: [&str; 9] =
    ["nc", "ca", "cg", "cs", "volatile", "L1::evict_normal", "L1::no_allocate", "L2::128B", "L2::256B"];

fn access<'a>(
    builder: &mut Builder<'a>,
    parts: &[&str],
    data: &Operand<'a>,
    (base, offset): (&'a str, i32),
) -> Result<bool, Fault> {
    let (space, shape) = match &parts[1..] {
        ["shared", shape @ ..] => (SHARED, shape),
        ["param", shape @ ..] => (PARAM, shape),
        ["relaxed", "gpu", "global", shape @ ..] => (COMMON, shape),
        ["global", shape @ ..] | shape => (GLOBAL, shape),
    };
    let (words, kind) = match (shape, data) {
        ([kind], Operand::Word(word)) => (std::slice::from_ref(word), *kind),
        (["v2", kind], Operand::List(words)) if words.len() == 2 => (&words[..], *kind),
        (["v4", kind], Operand::List(words)) if words.len() == 4 => (&words[..], *kind),
        _ => return Ok(false),
    };
    let width = Width::of(kind)?;
    let shape = (width.bytes().min(4), width.bytes() * words.len());
    let address = builder.source(base, if matches!(space, GLOBAL | COMMON) { Width::B64 } else { Width::B32 })?;
    let mut registers = Vec::new();
    for word in words {
        registers.push(match builder.register(word) {
            Some(register) if register.1 >= width => register,
            _ if parts[0] == "st" => (builder.source(word, width)?, width),
            _ => fault!("{word} cannot hold a {kind}"),
        });
    }
    let mut slots: Vec<Slot> =
        registers.iter().flat_map(|(pair, _)| &pair[..width.bytes().div_ceil(4)]).copied().collect();
    let run: Handler = match (parts[0], space) {
        ("ld", GLOBAL) => by_shape!(load, GLOBAL, shape),
        ("ld", SHARED) => by_shape!(load, SHARED, shape),
        ("ld", PARAM) => by_shape!(load_parameter, PARAM, shape),
        ("st", GLOBAL) => by_shape!(store, GLOBAL, shape),
        ("st", COMMON) => by_shape!(store, COMMON, shape, (1, 1), (2, 2), (4, 4)),
        ("st", SHARED) => by_shape!(store, SHARED, shape),
        _ => return Ok(false),
    };
    if parts[0] == "st" {
        slots.extend(address);
        builder.emit(run, Flow::Next, &[], &slots, offset);
        return Ok(true);
    }
    builder.emit(run, Flow::Next, &slots, &address, offset);
    for (pair, _) in registers.into_iter().filter(|register| register.1 > width) {
        if let "s8" | "s16" = kind {
            arithmetic::emit(builder, &format!("cvt.s32.{kind}"), [pair[0], ZERO], &pair[..1]);
        }
        if pair[1] != ZERO {
            arithmetic::emit(
                builder,
                if kind.starts_with('s') { "cvt.s64.s32" } else { "cvt.u64.u32" },
                pair,
                &pair[..1],
            );
        }
    }
    Ok(true)
}

/// Slots: the old value, the address and the argument.
#[inline(always)]
fn atomic<const SPACE: u8>(
    machine: &mut Machine,
    instruction: &Instruction,
    mask: u32,
    change: fn(u32, u32) -> u32,
) -> Result<(), Fault> {
    let arguments = *machine.get(instruction.slots[3]);
    let mut old = [0; 32];
    if SPACE == GLOBAL {
        let pointers = global_pointers(machine, instruction, 1, mask, (4, true))?;
        for lane in lanes(mask) {
            // SAFETY: `locate` has checked the range and the alignment.
            let word = unsafe { AtomicU32::from_ptr(pointers[lane].cast()) };
            old[lane] = !word.update(Ordering::SeqCst, Ordering::SeqCst, |stored| !change(!stored, arguments[lane]));
        }
    } else {
        let addresses = shared_addresses(machine, instruction.slots[1], instruction.immediate, mask, 4)?;
        for lane in lanes(mask) {
            old[lane] = machine.shared.update(addresses[lane], lane, |value| change(value, arguments[lane]))?;
        }
    }
    machine.set(instruction.slots[0], mask, &old);
    Ok(())
}

/// Slots: the source address, the destination, and how many of the 16 bytes to read; zeros fill the rest.
#[inline(always)]
fn copy_async(machine: &mut Machine, instruction: &Instruction, mask: u32) -> Result<(), Fault> {
    let sizes = *machine.get(instruction.slots[3]);
    let reading = lanes(mask).filter(|&lane| sizes[lane] != 0).fold(0, |reading, lane| reading | (1 << lane));
    let mut data = [[0; 16]; 32];
    if reading != 0 {
        let pointers = global_pointers(machine, instruction, 0, reading, (16, false))?;
        for lane in lanes(reading) {
            if sizes[lane] != 16 {
                fault!("a cp.async of {} bytes is not modelled", sizes[lane]);
            }
            // SAFETY: `locate` has checked the range.
            data[lane] = (!unsafe { pointers[lane].cast::<u128>().read_unaligned() }).to_le_bytes();
        }
    }
    let addresses = shared_addresses(machine, instruction.slots[2], 0, mask, 16)?;
    lanes(mask).try_for_each(|lane| machine.copies.start(&mut machine.shared, lane, addresses[lane], data[lane]))
}

pub fn decode<'a>(builder: &mut Builder<'a>, opcode: &str, operands: &[Operand<'a>]) -> Result<bool, Fault> {
    use Operand::{Address, Word};
    let parts: Vec<&str> = opcode.split('.').filter(|part| !HINTS.contains(part)).collect();
    match (&parts[..], operands) {
        (["ld", ..], [data, Address(base, offset)]) | (["st", ..], [Address(base, offset), data]) => {
            let at = builder.kernel.code.len();
            let is_modelled = access(builder, &parts, data, (base, *offset))?;
            if is_modelled {
                builder.kernel.code[at].is_read_only = opcode.contains(".nc.");
            }
            return Ok(is_modelled);
        }
        (["red", rest @ ..], [_, _]) => {
            return decode(builder, &format!("atom.{}", rest.join(".")), &[&[Word("_")], operands].concat());
        }
        (["atom", space, name, "u32"], [Word(old), Address(base, offset), Word(argument)]) => {
            let run: Handler = match (*space, *name) {
                ("global", "add") => |m, i, mask| atomic::<GLOBAL>(m, i, mask, u32::wrapping_add),
                ("global", "inc") => {
                    |m, i, mask| atomic::<GLOBAL>(m, i, mask, |n, top| if n >= top { 0 } else { n + 1 })
                }
                ("shared", "add") => |m, i, mask| atomic::<SHARED>(m, i, mask, u32::wrapping_add),
                _ => return Ok(false),
            };
            let old = builder.target(old, Width::B32)?;
            let address = builder.source(base, Width::B32)?;
            let argument = builder.source(argument, Width::B32)?;
            builder.emit(run, Flow::Next, &old[..1], &[address[0], address[1], argument[0]], *offset);
        }
        (["prefetch", "global", "L2"], [Address(base, 0)]) => {
            // A GPU ignores a prefetch that strays, but a kernel that makes one has a wrong address.
            let run: Handler = |machine, instruction, mask| {
                let low = machine.get(instruction.slots[0]);
                let high = machine.get(instruction.slots[1]);
                let addresses = each_lane(|lane| u64::from(low[lane]) | (u64::from(high[lane]) << 32));
                machine.global.locate(&addresses, mask, 1)?;
                if let Some(counts) = &mut machine.counts {
                    counts.prefetches += u64::from(mask.count_ones());
                }
                Ok(())
            };
            let address = builder.source(base, Width::B64)?;
            builder.emit(run, Flow::Next, &[], &address, 0);
        }
        (["membar", "gl"], []) => {
            let run: Handler = |_, _, _| {
                fence(Ordering::SeqCst);
                Ok(())
            };
            builder.emit(run, Flow::Next, &[], &[], 0);
        }
        (["cp", "async", "shared", "global"], [Address(to, 0), Address(from, offset), Word("16"), Word(size)]) => {
            let from = builder.source(from, Width::B64)?;
            let to = builder.source(to, Width::B32)?;
            let sources = [from[0], from[1], to[0], builder.source(size, Width::B32)?[0]];
            let run = handler!(|machine, instruction, mask| copy_async(machine, instruction, mask));
            builder.emit(run, Flow::Next, &[], &sources, *offset);
        }
        (["cp", "async", "commit_group"], []) => {
            let run: Handler = |machine, _, mask| {
                machine.copies.commit(mask);
                Ok(())
            };
            builder.emit(run, Flow::Next, &[], &[], 0);
        }
        (["cp", "async", "wait_group"], [Word(keep)]) => {
            let Some(keep) = literal(keep) else { return Ok(false) };
            let run: Handler = |machine, i, mask| machine.copies.wait(&mut machine.shared, mask, i.immediate as u32);
            builder.emit(run, Flow::Next, &[], &[], keep as i32);
        }
        _ => return Ok(false),
    }
    Ok(true)
}
