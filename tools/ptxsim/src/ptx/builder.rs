//! Resolves the names in one kernel. Every operand becomes slots of the register file, literals included, so an
//! instruction never asks what kind its operands are.

use std::collections::HashMap;

use super::syntax::Variable;
use super::{Kernel, Operand, Preset, Target, compact};
use crate::warp::{Flow, Handler, Instruction, MAX_OPERANDS, Slot, ZERO};
use crate::{Fault, fault, isa};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Width {
    Predicate,
    B8,
    B16,
    B32,
    B64,
}

impl Width {
    pub fn of(name: &str) -> Result<Self, Fault> {
        Ok(match name.trim_start_matches('.') {
            "pred" => Self::Predicate,
            "b8" | "u8" | "s8" => Self::B8,
            "b16" | "u16" | "s16" | "f16" => Self::B16,
            "b32" | "u32" | "s32" | "f32" => Self::B32,
            "b64" | "u64" | "s64" => Self::B64,
            _ => fault!("the type `{name}` is not modelled"),
        })
    }

    pub fn bytes(self) -> usize {
        [1, 1, 2, 4, 8][self as usize]
    }
}

/// The slots of a value's low and high 32 bits.
pub type Pair = [Slot; 2];

pub struct Builder<'a> {
    pub kernel: Kernel,
    pub target: Target,
    pub shared: Vec<Variable<'a>>,
    /// Declarations such as `%r<20>`, by their prefix.
    families: HashMap<&'a str, Width>,
    registers: HashMap<&'a str, (Pair, Width)>,
    /// Registers that are declared one by one, with the depth of their scope.
    scoped: Vec<(&'a str, u32, (Pair, Width))>,
    symbols: HashMap<&'a str, u32>,
    presets: HashMap<Preset, Slot>,
    labels: HashMap<&'a str, usize>,
    branches: Vec<(usize, &'a str)>,
    line: u32,
    guard: (Slot, bool),
}

impl<'a> Builder<'a> {
    pub fn new(name: &str, target: Target, shared: &[Variable<'a>]) -> Self {
        let kernel = Kernel {
            name: name.to_owned(),
            parameter_bytes: 0,
            max_threads: 1024,
            static_shared: 0,
            slots: 1,
            has_products: false,
            presets: Vec::new(),
            code: Vec::new(),
            lines: Vec::new(),
        };
        Self {
            kernel,
            target,
            shared: shared.to_vec(),
            families: HashMap::new(),
            registers: HashMap::new(),
            scoped: Vec::new(),
            symbols: HashMap::new(),
            presets: HashMap::from([(Preset::Literal(0), ZERO)]),
            labels: HashMap::new(),
            branches: Vec::new(),
            line: 0,
            guard: (ZERO, false),
        }
    }

    pub(super) fn parameter(&mut self, variable: Variable<'a>) {
        let offset = self.kernel.parameter_bytes.next_multiple_of(variable.align);
        self.symbols.insert(variable.name, offset as u32);
        self.kernel.parameter_bytes = offset + variable.bytes.unwrap_or(0);
    }

    pub(super) fn declare(&mut self, name: &'a str, width: Width, numbered: bool, depth: u32) {
        if numbered {
            self.families.insert(name, width);
        } else {
            let register = (self.fresh(width), width);
            self.scoped.push((name, depth, register));
        }
    }

    pub(super) fn leave_scope(&mut self, depth: u32) {
        self.scoped.retain(|register| register.1 < depth);
    }

    pub(super) fn label(&mut self, name: &'a str) {
        self.labels.insert(name, self.kernel.code.len());
    }

    pub(super) fn instruction(
        &mut self,
        line: u32,
        guard: Option<(bool, &'a str)>,
        opcode: &str,
        operands: &[Operand<'a>],
    ) -> Result<(), Fault> {
        self.line = line;
        self.guard = match guard {
            Some((negated, name)) => (self.target(name, Width::Predicate)?[0], negated),
            None => (ZERO, false),
        };
        if !isa::decode(self, opcode, operands)? {
            fault!("the instruction `{opcode}` is not modelled, or not with these operands");
        }
        Ok(())
    }

    pub(super) fn finish(mut self) -> Result<Kernel, Fault> {
        self.guard = (ZERO, false);
        self.control(Flow::Trap);
        for (at, label) in self.branches {
            let Some(&target) = self.labels.get(label) else { fault!("the label {label} is not defined") };
            self.kernel.code[at].immediate = target as i32;
        }
        if self.kernel.slots > usize::from(Slot::MAX) {
            fault!("{} has more than {} registers", self.kernel.name, Slot::MAX);
        }
        self.kernel.static_shared = self.kernel.static_shared.next_multiple_of(16);
        self.kernel.presets = self.presets.into_iter().map(|(preset, slot)| (slot, preset)).collect();
        compact::share_slots(&mut self.kernel);
        Ok(self.kernel)
    }

    fn slot(&mut self) -> Slot {
        self.kernel.slots += 1;
        (self.kernel.slots - 1) as Slot
    }

    fn fresh(&mut self, width: Width) -> Pair {
        [self.slot(), if width == Width::B64 { self.slot() } else { ZERO }]
    }

    fn preset(&mut self, preset: Preset) -> Slot {
        if let Some(&slot) = self.presets.get(&preset) {
            return slot;
        }
        let slot = self.slot();
        self.presets.insert(preset, slot);
        slot
    }

    pub fn register(&mut self, name: &'a str) -> Option<(Pair, Width)> {
        if let Some(found) = self.scoped.iter().rfind(|register| register.0 == name) {
            return Some(found.2);
        }
        if let Some(&found) = self.registers.get(name) {
            return Some(found);
        }
        let width = *self.families.get(name.trim_end_matches(|c: char| c.is_ascii_digit()))?;
        let register = (self.fresh(width), width);
        self.registers.insert(name, register);
        Some(register)
    }

    /// A register to be written, or `_` for a result that nobody wants.
    pub fn target(&mut self, name: &'a str, width: Width) -> Result<Pair, Fault> {
        match self.register(name) {
            Some((pair, declared)) if declared == width => Ok(pair),
            None if name == "_" => Ok(self.fresh(width)),
            _ => fault!("{name} is not a register of type {width:?}"),
        }
    }

    /// A value to be read. A register may be wider than the instruction's type.
    pub fn source(&mut self, word: &'a str, width: Width) -> Result<Pair, Fault> {
        if let Some((pair, declared)) = self.register(word) {
            if declared < width || (width == Width::Predicate && declared != width) {
                fault!("{word} is not a register of type {width:?}");
            }
            return Ok(pair);
        }
        if let Some(value) = literal(word) {
            let value = if width == Width::Predicate && value != 0 { u64::MAX } else { value };
            let high = if width == Width::B64 { (value >> 32) as u32 } else { 0 };
            return Ok([value as u32, high].map(|half| self.preset(Preset::Literal(half))));
        }
        let Some(preset) = special(word).or_else(|| self.symbol(word)) else { fault!("`{word}` is not modelled") };
        Ok([self.preset(preset), ZERO])
    }

    /// The address of a parameter or a shared variable, each in its own space.
    fn symbol(&mut self, name: &'a str) -> Option<Preset> {
        if let Some(&address) = self.symbols.get(name) {
            return Some(Preset::Literal(address));
        }
        let variable = self.shared.iter().find(|variable| variable.name == name)?;
        let Some(bytes) = variable.bytes else { return (variable.align <= 16).then_some(Preset::DynamicShared) };
        let address = self.kernel.static_shared.next_multiple_of(variable.align);
        self.kernel.static_shared = address + bytes;
        self.symbols.insert(name, address as u32);
        Some(Preset::Literal(address as u32))
    }

    pub fn emit(&mut self, run: Handler, flow: Flow, targets: &[Slot], sources: &[Slot], immediate: i32) {
        let mut slots = [ZERO; MAX_OPERANDS];
        slots[..targets.len()].copy_from_slice(targets);
        slots[targets.len()..][..sources.len()].copy_from_slice(sources);
        let (guard, negated) = self.guard;
        self.kernel.code.push(Instruction {
            run,
            flow,
            guard,
            negated,
            is_read_only: false,
            targets: targets.len() as u8,
            slots,
            immediate,
        });
        self.kernel.lines.push(self.line);
    }

    pub fn control(&mut self, flow: Flow) {
        self.emit(|_, _, _| Ok(()), flow, &[], &[], 0);
    }

    pub fn branch(&mut self, label: &'a str) {
        self.branches.push((self.kernel.code.len(), label));
        self.control(Flow::Branch);
    }
}

pub fn literal(word: &str) -> Option<u64> {
    let word = word.strip_suffix('U').unwrap_or(word);
    match word.get(..2) {
        Some("0x" | "0X" | "0f" | "0F") => u64::from_str_radix(&word[2..], 16).ok(),
        _ => word.parse().ok().or_else(|| word.parse::<i64>().ok().map(|value| value as u64)),
    }
}

fn special(word: &str) -> Option<Preset> {
    match word {
        "%laneid" => return Some(Preset::Lane),
        "WARP_SZ" => return Some(Preset::Literal(32)),
        _ => {}
    }
    let (name, axis) = word.split_once('.')?;
    let axis = ["x", "y", "z"].iter().position(|&known| known == axis)?;
    Some(match name {
        "%tid" => Preset::Thread(axis),
        "%ntid" => Preset::BlockSize(axis),
        "%ctaid" => Preset::Block(axis),
        "%nctaid" => Preset::GridSize(axis),
        _ => return None,
    })
}
