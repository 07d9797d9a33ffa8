//! `mma` and `ldmatrix`. Which lane holds which element is tested against CuTe's traits.
//!
//! Every modelled shape is 16 x 8 x (8 x `PER`), where a register holds `PER` elements: 1 of tf32, 2 of f16, 4 of s8.

use super::memory::{item, shared_addresses};
use super::{half, handler, sources, targets};
use crate::Fault;
use crate::ptx::{Builder, Operand, Width};
use crate::warp::{ALL_LANES, Flow, Instruction, Machine, Row, each_lane};

/// The registers of A, B and C.
type Operands<'a, const SUMS: usize> = ([&'a Row; 4], [&'a Row; 2], [&'a Row; SUMS]);

/// A B + C. `element` takes one element out of a register.
///
/// Lane `4g + t` holds, in each register, `PER` consecutive values of k starting at `PER * t`. A's registers are rows
/// g and g + 8 of the first half of k, then of the second; B's are column g of each half. C's are columns 2t and
/// 2t + 1 of row g, then of row g + 8.
#[inline(always)]
fn product<const PER: usize, T: Copy + Default>(
    (a, b, c): Operands<4>,
    element: impl Fn(u32, usize) -> T,
    (from_bits, to_bits): (impl Fn(u32) -> T, impl Fn(T) -> u32),
    multiply_add: impl Fn(T, T, T) -> T,
) -> [Row; 4] {
    let mut inputs = [[[T::default(); 32]; PER]; 6];
    for (rows, words) in inputs.iter_mut().zip([a[0], a[1], a[2], a[3], b[0], b[1]]) {
        for (index, row) in rows.iter_mut().enumerate() {
            *row = each_lane(|lane| element(words[lane], index));
        }
    }
    let mut b = [[[[T::default(); 8]; 4]; PER]; 2];
    for (by_thread, row) in b.as_flattened_mut().iter_mut().zip(inputs[4..].as_flattened()) {
        for lane in 0..32 {
            by_thread[lane % 4][lane / 4] = row[lane];
        }
    }
    let mut results = [[0; 32]; 4];
    for upper in 0..2 {
        let even = c[2 * upper];
        let odd = c[2 * upper + 1];
        let mut sums = [[T::default(); 8]; 8];
        for (lane, pair) in sums.as_flattened_mut().chunks_exact_mut(2).enumerate() {
            (pair[0], pair[1]) = (from_bits(even[lane]), from_bits(odd[lane]));
        }
        for (half, b) in b.iter().enumerate() {
            for (a, b) in inputs[2 * half + upper].iter().zip(b) {
                for (thread, b) in b.iter().enumerate() {
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let a = a[4 * row + thread];
                        for column in 0..8 {
                            sums[column] = multiply_add(a, b[column], sums[column]);
                        }
                    }
                }
            }
        }
        for parity in 0..2 {
            results[2 * upper + parity] = each_lane(|lane| to_bits(sums.as_flattened()[2 * lane + parity]));
        }
    }
    results
}

#[inline(always)]
pub fn product_f16(operands: Operands<4>) -> [Row; 4] {
    let element = |word: u32, index| half::widen((word >> (16 * index)) as u16);
    product::<2, _>(operands, element, (f32::from_bits, f32::to_bits), f32::mul_add)
}

/// A register of C holds a pair of f16. The sums are rounded once, at the end.
#[inline(always)]
fn product_with_f16_sums((a, b, c): Operands<2>) -> [Row; 2] {
    let widened = |pairs: &Row, index: usize| each_lane(|lane| half::unpack(pairs[lane])[index].to_bits());
    let sums = product_f16((a, b, [&widened(c[0], 0), &widened(c[0], 1), &widened(c[1], 0), &widened(c[1], 1)]));
    let packed =
        |low: &Row, high: &Row| each_lane(|lane| half::pack(f32::from_bits(low[lane]), f32::from_bits(high[lane])));
    [packed(&sums[0], &sums[1]), packed(&sums[2], &sums[3])]
}

/// Slots: `SUMS` of D, four of A, two of B, `SUMS` of C.
#[inline(always)]
fn mma<const SUMS: usize>(
    machine: &mut Machine,
    instruction: &Instruction,
    multiply: impl Fn([&Row; 4], [&Row; 2], [&Row; SUMS]) -> [Row; SUMS],
) -> Result<(), Fault> {
    use std::array::from_fn;
    let source = |index: usize| machine.get(instruction.slots[SUMS + index]);
    let results = multiply(from_fn(source), from_fn(|index| source(4 + index)), from_fn(|index| source(6 + index)));
    for (slot, result) in instruction.slots.iter().zip(&results) {
        machine.set(*slot, ALL_LANES, result);
    }
    if let Some(counts) = &mut machine.counts {
        counts.mma += 1;
    }
    Ok(())
}

/// Lanes 8m to 8m + 7 give the addresses of matrix m's rows of eight 16-bit elements. Lane `4g + t` receives
/// elements 2t and 2t + 1 of row g, or transposed, element g of rows 2t and 2t + 1.
#[inline(always)]
fn load_matrices<const TRANSPOSED: bool>(machine: &mut Machine, instruction: &Instruction) -> Result<(), Fault> {
    let count = usize::from(instruction.targets);
    let givers = ALL_LANES >> (32 - 8 * count);
    let addresses = shared_addresses(machine, instruction.slots[count], instruction.immediate, givers, 16)?;
    let pointers = machine.shared.load::<16>(&addresses, givers)?;
    for matrix in 0..count {
        // SAFETY: `load` gives every lane a pointer to 16 bytes.
        let rows: [[u8; 16]; 8] = std::array::from_fn(|row| unsafe { *pointers[8 * matrix + row].cast() });
        let result = each_lane(|lane| match (TRANSPOSED, lane / 4, lane % 4) {
            (false, _, _) => item::<4>(rows.as_flattened(), lane),
            (true, g, t) => item::<2>(&rows[2 * t], g) | (item::<2>(&rows[2 * t + 1], g) << 16),
        });
        machine.set(instruction.slots[matrix], ALL_LANES, &result);
    }
    Ok(())
}

pub fn decode<'a>(builder: &mut Builder<'a>, opcode: &str, operands: &[Operand<'a>]) -> Result<bool, Fault> {
    use Operand::{Address, List};
    match operands {
        [List(d), List(a), List(b), List(c)] if [a, b, c].map(Vec::len) == [4, 2, d.len()] => {
            let run = match (opcode.strip_prefix("mma.sync.aligned."), d.len()) {
                (Some("m16n8k8.row.col.f32.tf32.tf32.f32"), 4) => handler!(|machine, instruction, _mask| {
                    let element = |word: u32, _| f32::from_bits(word & !0x1FFF);
                    mma(
                        machine,
                        instruction,
                        #[inline(always)]
                        |a, b, c| product::<1, _>((a, b, c), element, (f32::from_bits, f32::to_bits), f32::mul_add),
                    )
                }),
                (Some("m16n8k16.row.col.f32.f16.f16.f32"), 4) => {
                    handler!(|machine, instruction, _mask| mma(
                        machine,
                        instruction,
                        #[inline(always)]
                        |a, b, c| product_f16((a, b, c))
                    ))
                }
                (Some("m16n8k16.row.col.f16.f16.f16.f16"), 2) => {
                    handler!(|machine, instruction, _mask| mma(
                        machine,
                        instruction,
                        #[inline(always)]
                        |a, b, c| product_with_f16_sums((a, b, c))
                    ))
                }
                (Some("m16n8k32.row.col.s32.s8.s8.s32"), 4) => handler!(|machine, instruction, _mask| {
                    let element = |word: u32, index| (word << (24 - 8 * index)) as i32 >> 24;
                    let multiply_add = |a: i32, b: i32, sum: i32| sum.wrapping_add(a.wrapping_mul(b));
                    mma(
                        machine,
                        instruction,
                        #[inline(always)]
                        |a, b, c| {
                            product::<4, _>((a, b, c), element, (u32::cast_signed, i32::cast_unsigned), multiply_add)
                        },
                    )
                }),
                _ => return Ok(false),
            };
            let targets = targets(builder, d, Width::B32)?;
            let sources = sources(builder, &[&a[..], b, c].concat(), Width::B32)?;
            builder.emit(run, Flow::Collective, &targets, &sources, 0);
        }
        [List(results), Address(base, offset)] if matches!(results.len(), 1 | 2 | 4) => {
            let run = match opcode.strip_prefix(&format!("ldmatrix.sync.aligned.m8n8.x{}.", results.len())) {
                Some("shared.b16") => handler!(|machine, i, _mask| load_matrices::<false>(machine, i)),
                Some("trans.shared.b16") => handler!(|machine, i, _mask| load_matrices::<true>(machine, i)),
                _ => return Ok(false),
            };
            let targets = targets(builder, results, Width::B32)?;
            let address = builder.source(base, Width::B32)?;
            builder.emit(run, Flow::Collective, &targets, &address, *offset);
        }
        _ => return Ok(false),
    }
    Ok(true)
}
