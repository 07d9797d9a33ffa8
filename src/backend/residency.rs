//! Which weights the host keeps in memory, and which it reads from their file as they are needed.

use std::collections::HashSet;

use crate::program::{OpKind, Program, Weight};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Residency {
    pub experts_in_file: bool,
    /// A table that is only looked up, and has more bytes than this, is read by the row.
    pub largest_table: u64,
    /// Whether the other such tables are copied, and not used where the file is mapped.
    pub copies_tables: bool,
    /// Whether the copies are kept from being swapped out.
    pub is_locked: bool,
}

impl Default for Residency {
    fn default() -> Self {
        Self { experts_in_file: false, largest_table: 4 << 30, copies_tables: false, is_locked: false }
    }
}

impl Residency {
    /// The weights of which the host makes its own copy. One may be listed twice.
    pub fn copied<'a>(&self, program: &'a Program) -> Vec<&'a Weight> {
        let experts = program.ops.iter().filter(|op| self.experts_in_file && matches!(op.kind, OpKind::Experts(_)));
        let in_file: HashSet<&str> = experts.flat_map(|op| op.kind.weights()).map(|weight| &*weight.name).collect();
        let products = program.multiplied().filter(|weight| !in_file.contains(&*weight.name));
        products.chain(tables(program).filter(|table| self.copies_tables && !self.is_by_row(table))).collect()
    }

    pub fn is_by_row(&self, table: &Weight) -> bool {
        table.bytes() as u64 > self.largest_table
    }

    /// The bytes of a program's weights that have to be in memory.
    pub fn bytes(&self, program: &Program) -> u64 {
        let mut seen = HashSet::new();
        let all = self.copied(program).into_iter().chain(tables(program).filter(|table| !self.is_by_row(table)));
        all.filter(|weight| seen.insert(&weight.name)).map(|weight| weight.bytes() as u64).sum()
    }
}

/// The weights that are only looked up.
pub fn tables(program: &Program) -> impl Iterator<Item = &Weight> {
    let multiplied: HashSet<&str> = program.multiplied().map(|weight| &*weight.name).collect();
    program.weights().into_iter().filter(move |weight| !multiplied.contains(&*weight.name))
}
