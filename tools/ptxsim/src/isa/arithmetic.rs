//! Instructions in which each lane computes one value from its own registers.

use super::half::{narrow, pack, pairwise, widen};
use super::{handler, sources, targets};
use crate::Fault;
use crate::ptx::{Builder, Operand, Width};
use crate::warp::{Flow, Handler, Slot, ZERO};

/// A type that a register can hold.
trait Value: Copy + Default {
    const WIDTH: Width;
    fn from_words(low: u32, high: u32) -> Self;
    fn to_words(self) -> (u32, u32);
}

macro_rules! integers {
    ($($type:ty: $width:ident),*) => {$(
        impl Value for $type {
            const WIDTH: Width = Width::$width;
            #[inline(always)]
            fn from_words(low: u32, high: u32) -> Self {
                (u64::from(low) | (u64::from(high) << 32)) as Self
            }
            #[inline(always)]
            fn to_words(self) -> (u32, u32) {
                (self as u32, (self as u64 >> 32) as u32)
            }
        }
    )*};
}
integers!(u8: B8, i8: B8, u16: B16, i16: B16, u32: B32, i32: B32, u64: B64, i64: B64);

impl Value for f32 {
    const WIDTH: Width = Width::B32;
    #[inline(always)]
    fn from_words(low: u32, _: u32) -> Self {
        f32::from_bits(low)
    }
    #[inline(always)]
    fn to_words(self) -> (u32, u32) {
        (self.to_bits(), 0)
    }
}

impl Value for bool {
    const WIDTH: Width = Width::Predicate;
    #[inline(always)]
    fn from_words(low: u32, _: u32) -> Self {
        low != 0
    }
    #[inline(always)]
    fn to_words(self) -> (u32, u32) {
        (u32::from(self).wrapping_neg(), 0)
    }
}

/// A handler, with the widths of its result and its arguments. Each of those takes two slots.
type Operation = (Handler, &'static [Width]);

macro_rules! op {
    ($result:ty = |$($name:ident: $type:ty),*| $value:expr) => {{
        let run = handler!(|machine, instruction, mask| {
            let mut at = 0;
            $(
                at += 2;
                let $name = (machine.get(instruction.slots[at]), machine.get(instruction.slots[at + 1]));
            )*
            let mut low = [0; 32];
            let mut high = [0; 32];
            for lane in 0..32 {
                $(let $name = <$type>::from_words($name.0[lane], $name.1[lane]);)*
                let value: $result = $value;
                (low[lane], high[lane]) = value.to_words();
            }
            machine.set(instruction.slots[0], mask, &low);
            if <$result>::WIDTH == Width::B64 {
                machine.set(instruction.slots[1], mask, &high);
            }
            Ok(())
        });
        (run, &const { [<$result>::WIDTH, $(<$type>::WIDTH),*] }[..])
    }};
}

/// What signed and unsigned integers of one width share.
macro_rules! bitwise {
    ($name:expr, $t:ty) => {
        match $name {
            "mov" => op!($t = |a: $t| a),
            "selp" => op!($t = |a: $t, b: $t, p: bool| if p { a } else { b }),
            "add" => op!($t = |a: $t, b: $t| a.wrapping_add(b)),
            "sub" => op!($t = |a: $t, b: $t| a.wrapping_sub(b)),
            "neg" => op!($t = |a: $t| a.wrapping_neg()),
            "mul.lo" => op!($t = |a: $t, b: $t| a.wrapping_mul(b)),
            "mad.lo" => op!($t = |a: $t, b: $t, c: $t| a.wrapping_mul(b).wrapping_add(c)),
            "and" => op!($t = |a: $t, b: $t| a & b),
            "or" => op!($t = |a: $t, b: $t| a | b),
            "xor" => op!($t = |a: $t, b: $t| a ^ b),
            "not" => op!($t = |a: $t| !a),
            "shl" => op!($t = |a: $t, n: u32| a.unbounded_shl(n)),
            "popc" => op!(u32 = |a: $t| a.count_ones()),
            "clz" => op!(u32 = |a: $t| a.leading_zeros()),
            "brev" => op!($t = |a: $t| a.reverse_bits()),
            "setp.eq" => op!(bool = |a: $t, b: $t| a == b),
            "setp.ne" => op!(bool = |a: $t, b: $t| a != b),
            _ => return None,
        }
    };
}

/// What depends on the sign. Division by zero gives poison.
macro_rules! ordered {
    ($name:expr, $t:ty, $wide:ty, $otherwise:expr) => {
        match $name {
            "min" => op!($t = |a: $t, b: $t| a.min(b)),
            "max" => op!($t = |a: $t, b: $t| a.max(b)),
            "div" => op!($t = |a: $t, b: $t| a.checked_div(b).unwrap_or(!0)),
            "rem" => op!($t = |a: $t, b: $t| a.checked_rem(b).unwrap_or(!0)),
            "shr" => op!($t = |a: $t, n: u32| a.unbounded_shr(n)),
            "mul.hi" => op!($t = |a: $t, b: $t| ((<$wide>::from(a) * <$wide>::from(b)) >> <$t>::BITS) as $t),
            "setp.lt" => op!(bool = |a: $t, b: $t| a < b),
            "setp.le" => op!(bool = |a: $t, b: $t| a <= b),
            "setp.gt" => op!(bool = |a: $t, b: $t| a > b),
            "setp.ge" => op!(bool = |a: $t, b: $t| a >= b),
            _ => return $otherwise,
        }
    };
}

fn integer(name: &str, kind: &str) -> Option<Operation> {
    let any_sign = || {
        Some(match kind {
            "b16" | "u16" | "s16" => bitwise!(name, u16),
            "b32" | "u32" | "s32" => bitwise!(name, u32),
            "b64" | "u64" | "s64" => bitwise!(name, u64),
            _ => return None,
        })
    };
    Some(match kind {
        "u16" | "b16" => ordered!(name, u16, u32, any_sign()),
        "s16" => ordered!(name, i16, i32, any_sign()),
        "u32" | "b32" => ordered!(name, u32, u64, any_sign()),
        "s32" => ordered!(name, i32, i64, any_sign()),
        "u64" | "b64" => ordered!(name, u64, u128, any_sign()),
        "s64" => ordered!(name, i64, i128, any_sign()),
        _ => return None,
    })
}

/// The special function unit is good to about two units in the last place, and no kernel may count on more.
#[inline(always)]
fn rough(exact: f32) -> f32 {
    if exact.is_normal() { f32::from_bits(exact.to_bits() & !1) } else { flush(exact) }
}

#[inline(always)]
fn flush(value: f32) -> f32 {
    if value.is_subnormal() { 0.0_f32.copysign(value) } else { value }
}

/// Sine and cosine first round the angle in turns, so they lose precision far from zero.
#[inline(always)]
fn rounded_angle(angle: f32) -> f64 {
    f64::from(angle * (0.5 * std::f32::consts::FRAC_1_PI)) * std::f64::consts::TAU
}

fn float(name: &str) -> Option<Operation> {
    Some(match name {
        "mov" | "selp" => return integer(name, "b32"),
        "add" | "add.rn" => op!(f32 = |a: f32, b: f32| a + b),
        "sub" | "sub.rn" => op!(f32 = |a: f32, b: f32| a - b),
        "mul" | "mul.rn" => op!(f32 = |a: f32, b: f32| a * b),
        "fma.rn" => op!(f32 = |a: f32, b: f32, c: f32| a.mul_add(b, c)),
        "div.rn" => op!(f32 = |a: f32, b: f32| a / b),
        "rcp.rn" => op!(f32 = |a: f32| a.recip()),
        "sqrt.rn" => op!(f32 = |a: f32| a.sqrt()),
        "neg" => op!(f32 = |a: f32| -a),
        "abs" => op!(f32 = |a: f32| a.abs()),
        "min" => op!(f32 = |a: f32, b: f32| a.min(b)),
        "max" => op!(f32 = |a: f32, b: f32| a.max(b)),
        "max.NaN" => op!(f32 = |a: f32, b: f32| if a.is_nan() || b.is_nan() { f32::NAN } else { a.max(b) }),
        "copysign" => op!(f32 = |a: f32, b: f32| b.copysign(a)),
        "rcp.approx.ftz" => op!(f32 = |a: f32| rough(flush(a).recip())),
        "rsqrt.approx.ftz" => op!(f32 = |a: f32| rough(flush(a).sqrt().recip())),
        "ex2.approx.ftz" => op!(f32 = |a: f32| rough(a.exp2())),
        "lg2.approx.ftz" => op!(f32 = |a: f32| rough((flush(a).log2() * 4_194_304.0).round() / 4_194_304.0)),
        "sin.approx.ftz" => op!(f32 = |a: f32| rough(rounded_angle(a).sin() as f32)),
        "cos.approx.ftz" => op!(f32 = |a: f32| rough(rounded_angle(a).cos() as f32)),
        "setp.eq" => op!(bool = |a: f32, b: f32| a == b),
        "setp.neu" => op!(bool = |a: f32, b: f32| a != b),
        "setp.lt" => op!(bool = |a: f32, b: f32| a < b),
        "setp.le" => op!(bool = |a: f32, b: f32| a <= b),
        "setp.gt" => op!(bool = |a: f32, b: f32| a > b),
        "setp.ge" => op!(bool = |a: f32, b: f32| a >= b),
        "setp.ltu" => op!(bool = |a: f32, b: f32| a < b || a.is_nan() || b.is_nan()),
        "setp.leu" => op!(bool = |a: f32, b: f32| a <= b || a.is_nan() || b.is_nan()),
        "setp.gtu" => op!(bool = |a: f32, b: f32| a > b || a.is_nan() || b.is_nan()),
        "setp.geu" => op!(bool = |a: f32, b: f32| a >= b || a.is_nan() || b.is_nan()),
        "setp.nan" => op!(bool = |a: f32, b: f32| a.is_nan() || b.is_nan()),
        "setp.num" => op!(bool = |a: f32, b: f32| !a.is_nan() && !b.is_nan()),
        _ => return None,
    })
}

fn conversion(types: &str) -> Option<Operation> {
    Some(match types {
        "u16.u32" | "u16.u64" => op!(u16 = |a: u16| a),
        "u32.u64" => op!(u32 = |a: u32| a),
        "s16.s8" => op!(i16 = |a: i8| a.into()),
        "u32.u8" => op!(u32 = |a: u8| a.into()),
        "s32.s8" => op!(i32 = |a: i8| a.into()),
        "u32.u16" => op!(u32 = |a: u16| a.into()),
        "s32.s16" => op!(i32 = |a: i16| a.into()),
        "u64.u16" => op!(u64 = |a: u16| a.into()),
        "u64.u32" => op!(u64 = |a: u32| a.into()),
        "s64.s32" => op!(i64 = |a: i32| a.into()),
        "rn.f32.u16" => op!(f32 = |a: u16| a.into()),
        "rn.f32.s16" => op!(f32 = |a: i16| a.into()),
        "rn.f32.u32" => op!(f32 = |a: u32| a as f32),
        "rn.f32.s32" => op!(f32 = |a: i32| a as f32),
        "rzi.s32.f32" => op!(i32 = |a: f32| a as i32),
        "rzi.u32.f32" => op!(u32 = |a: f32| a as u32),
        "rni.s32.f32" => op!(i32 = |a: f32| a.round_ties_even() as i32),
        "rni.f32.f32" => op!(f32 = |a: f32| a.round_ties_even()),
        "rzi.f32.f32" => op!(f32 = |a: f32| a.trunc()),
        "f32.f16" => op!(f32 = |a: u16| widen(a)),
        "rn.f16.f32" => op!(u16 = |a: f32| narrow(a)),
        "rn.f16x2.f32" => op!(u32 = |high: f32, low: f32| pack(low, high)),
        "rna.tf32.f32" => {
            op!(u32 = |a: f32| if a.is_finite() { (a.to_bits() + 0x1000) & !0x1FFF } else { a.to_bits() })
        }
        _ => return None,
    })
}

#[inline(always)]
fn dot4(a: u32, a_signed: bool, b: u32, sum: i32) -> i32 {
    let signed = |word: u32, byte: u32| (word << (24 - 8 * byte)) as i32 >> 24;
    let left = |byte: u32| if a_signed { signed(a, byte) } else { (a >> (8 * byte) & 0xFF) as i32 };
    sum.wrapping_add(left(0) * signed(b, 0) + left(1) * signed(b, 1) + left(2) * signed(b, 2) + left(3) * signed(b, 3))
}

#[inline(always)]
fn permute(a: u32, b: u32, selectors: u32) -> u32 {
    let pick = |place: u32| {
        let selector = selectors >> (4 * place);
        let byte = (if selector & 4 == 0 { a } else { b } >> (8 * (selector & 3))) & 0xFF;
        (if selector & 8 == 0 { byte } else { (byte >> 7) * 0xFF }) << (8 * place)
    };
    pick(0) | pick(1) | pick(2) | pick(3)
}

#[inline(always)]
fn look_up(a: u32, b: u32, c: u32, table: u32) -> u32 {
    let choose = |by: u32, set: u32, clear: u32| (by & set) | (!by & clear);
    let entry = |index: u32| ((table >> index) & 1).wrapping_neg();
    let by_c = |index: u32| choose(c, entry(index + 1), entry(index));
    choose(a, choose(b, by_c(6), by_c(4)), choose(b, by_c(2), by_c(0)))
}

macro_rules! field {
    ($t:ty, $length:expr) => {
        !<$t>::MAX.unbounded_shl($length & 0xFF)
    };
}

fn operation(opcode: &str) -> Option<Operation> {
    Some(match opcode {
        "mov.pred" => op!(bool = |a: bool| a),
        "not.pred" => op!(bool = |a: bool| !a),
        "and.pred" => op!(bool = |a: bool, b: bool| a & b),
        "or.pred" => op!(bool = |a: bool, b: bool| a | b),
        "xor.pred" => op!(bool = |a: bool, b: bool| a ^ b),
        // Only global memory is in the generic address space, so a generic access to anything else is a fault.
        "cvta.to.global.u64" | "cvta.global.u64" | "cvta.shared.u64" | "cvta.to.shared.u64" => op!(u64 = |a: u64| a),
        "abs.s32" => op!(i32 = |a: i32| a.wrapping_abs()),
        "mul.wide.u16" => op!(u32 = |a: u16, b: u16| u32::from(a) * u32::from(b)),
        "mul.wide.s16" => op!(i32 = |a: i16, b: i16| i32::from(a) * i32::from(b)),
        "mul.wide.u32" => op!(u64 = |a: u32, b: u32| u64::from(a) * u64::from(b)),
        "mul.wide.s32" => op!(i64 = |a: i32, b: i32| i64::from(a) * i64::from(b)),
        "bfe.u32" => op!(u32 = |a: u32, at: u32, n: u32| a.unbounded_shr(at & 0xFF) & field!(u32, n)),
        "bfe.s32" => op!(i32 = |a: i32, at: u32, n: u32| {
            let unused = 32_u32.saturating_sub(n & 0xFF);
            a.unbounded_shr(at & 0xFF).unbounded_shl(unused).unbounded_shr(unused)
        }),
        "bfi.b32" => op!(u32 = |a: u32, b: u32, at: u32, n: u32| {
            b ^ ((b ^ a.unbounded_shl(at & 0xFF)) & field!(u32, n).unbounded_shl(at & 0xFF))
        }),
        "bfi.b64" => op!(u64 = |a: u64, b: u64, at: u32, n: u32| {
            b ^ ((b ^ a.unbounded_shl(at & 0xFF)) & field!(u64, n).unbounded_shl(at & 0xFF))
        }),
        "bfind.shiftamt.u32" => op!(u32 = |a: u32| if a == 0 { u32::MAX } else { a.leading_zeros() }),
        "shf.r.wrap.b32" => op!(u32 = |a: u32, b: u32, n: u32| (a >> (n % 32)) | b.unbounded_shl(32 - n % 32)),
        "shf.l.wrap.b32" => op!(u32 = |a: u32, b: u32, n: u32| (b << (n % 32)) | a.unbounded_shr(32 - n % 32)),
        "prmt.b32" => op!(u32 = |a: u32, b: u32, c: u32| permute(a, b, c)),
        "lop3.b32" => op!(u32 = |a: u32, b: u32, c: u32, table: u32| look_up(a, b, c, table)),
        "dp4a.s32.s32" => op!(i32 = |a: u32, b: u32, c: i32| dot4(a, true, b, c)),
        "dp4a.u32.s32" => op!(i32 = |a: u32, b: u32, c: i32| dot4(a, false, b, c)),
        "add.rn.f16x2" => op!(u32 = |a: u32, b: u32| pairwise(a, b, 0, |a, b, _| a + b)),
        "sub.rn.f16x2" => op!(u32 = |a: u32, b: u32| pairwise(a, b, 0, |a, b, _| a - b)),
        "mul.rn.f16x2" => op!(u32 = |a: u32, b: u32| pairwise(a, b, 0, |a, b, _| a * b)),
        "fma.rn.f16x2" => op!(u32 = |a: u32, b: u32, c: u32| pairwise(a, b, c, f32::mul_add)),
        _ => {
            return match (opcode.strip_prefix("cvt."), opcode.rsplit_once('.')?) {
                (Some(types), _) => conversion(types),
                (None, (name, "f32")) => float(name),
                (None, (name, kind)) => integer(name, kind),
            };
        }
    })
}

/// Appends the instruction `opcode` on slots that are already resolved, two for each operand.
pub fn emit(builder: &mut Builder, opcode: &str, target: [Slot; 2], sources: &[Slot]) {
    let (run, _) = operation(opcode).expect("the decoder expands only to instructions that exist");
    builder.emit(run, Flow::Next, &target, sources, 0);
}

pub fn decode<'a>(builder: &mut Builder<'a>, opcode: &str, operands: &[Operand<'a>]) -> Result<bool, Fault> {
    match (opcode, operands) {
        ("mov.b32", [Operand::Word(whole), Operand::List(halves)]) if halves.len() == 2 => {
            let target = builder.target(whole, Width::B32)?;
            let halves = sources(builder, halves, Width::B16)?;
            let (run, _) = op!(u32 = |low: u16, high: u16| u32::from(low) | (u32::from(high) << 16));
            builder.emit(run, Flow::Next, &target, &[halves[0], ZERO, halves[1]], 0);
        }
        ("mov.b32", [Operand::List(halves), Operand::Word(whole)]) if halves.len() == 2 => {
            let halves = targets(builder, halves, Width::B16)?;
            let source = builder.source(whole, Width::B32)?;
            let (run, _) = op!(u64 = |whole: u32| u64::from(whole & 0xFFFF) | (u64::from(whole >> 16) << 32));
            builder.emit(run, Flow::Next, &halves, &source, 0);
        }
        ("mov.b64", [Operand::Word(whole), Operand::List(halves)]) if halves.len() == 2 => {
            let target = builder.target(whole, Width::B64)?;
            let halves = sources(builder, halves, Width::B32)?;
            emit(builder, opcode, target, &halves);
        }
        ("mov.b64", [Operand::List(halves), Operand::Word(whole)]) if halves.len() == 2 => {
            let halves = targets(builder, halves, Width::B32)?;
            let source = builder.source(whole, Width::B64)?;
            emit(builder, opcode, [halves[0], halves[1]], &source);
        }
        _ => {
            let Some((run, widths)) = operation(opcode).filter(|found| found.1.len() == operands.len()) else {
                return Ok(false);
            };
            let mut slots = Vec::new();
            for (operand, &width) in operands.iter().zip(widths) {
                let Operand::Word(word) = operand else { return Ok(false) };
                slots.extend(if slots.is_empty() {
                    builder.target(word, width)?
                } else {
                    builder.source(word, width)?
                });
            }
            builder.emit(run, Flow::Next, &slots[..2], &slots[2..], 0);
        }
    }
    Ok(true)
}
