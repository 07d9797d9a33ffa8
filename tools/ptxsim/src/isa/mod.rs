//! The instructions that are modelled. Each is matched by its whole name, so an unknown modifier is refused too.

mod arithmetic;
mod collective;
pub mod half;
mod hopper;
mod memory;
mod tensor;

use crate::Fault;
use crate::ptx::{Builder, Operand, Width};
use crate::warp::{Flow, Slot};

/// Compiles a handler for AVX2 and for any CPU, and picks one.
macro_rules! handler {
    (|$machine:ident, $instruction:ident, $mask:ident| $body:expr) => {{
        use $crate::warp::{Handler, Instruction, Machine};
        #[inline(always)]
        fn portable($machine: &mut Machine, $instruction: &Instruction, $mask: u32) -> Result<(), $crate::Fault> {
            $body
        }
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,fma")]
        fn vectorised(machine: &mut Machine, instruction: &Instruction, mask: u32) -> Result<(), $crate::Fault> {
            portable(machine, instruction, mask)
        }
        match () {
            #[cfg(target_arch = "x86_64")]
            () if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") => vectorised as Handler,
            () => portable as Handler,
        }
    }};
}
use handler;

/// Appends the instruction to the kernel, or returns false if it is not modelled.
pub fn decode<'a>(builder: &mut Builder<'a>, opcode: &str, operands: &[Operand<'a>]) -> Result<bool, Fault> {
    match (opcode, operands) {
        ("bra" | "bra.uni", [Operand::Word(label)]) => builder.branch(label),
        ("ret" | "exit", []) => builder.control(Flow::Exit),
        ("trap", []) => builder.control(Flow::Trap),
        ("bar.sync" | "barrier.sync", [Operand::Word("0")]) => builder.control(Flow::Barrier),
        _ => {
            return Ok(arithmetic::decode(builder, opcode, operands)?
                || memory::decode(builder, opcode, operands)?
                || collective::decode(builder, opcode, operands)?
                || tensor::decode(builder, opcode, operands)?
                || hopper::decode(builder, opcode, operands)?);
        }
    }
    Ok(true)
}

fn targets<'a>(builder: &mut Builder<'a>, words: &[&'a str], width: Width) -> Result<Vec<Slot>, Fault> {
    words.iter().map(|word| Ok(builder.target(word, width)?[0])).collect()
}

fn sources<'a>(builder: &mut Builder<'a>, words: &[&'a str], width: Width) -> Result<Vec<Slot>, Fault> {
    words.iter().map(|word| Ok(builder.source(word, width)?[0])).collect()
}
