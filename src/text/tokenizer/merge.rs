//! Pair merging, which byte-pair encoding and SentencePiece share. They differ only in how a pair is ranked.

use std::{cmp::Reverse, collections::BinaryHeap, ops::Range};

use crate::Token;

/// A longer word is merged in parts of this many symbols. That bounds the memory, at about 70 bytes a symbol.
const MAX_SYMBOLS: usize = 1 << 18;

/// A stretch of a word, and its token if the vocabulary has one.
#[derive(Clone)]
pub struct Symbol {
    pub bytes: Range<usize>,
    pub token: Option<Token>,
}

/// What two neighbours become. Lower ranks merge first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Merge {
    pub rank: u32,
    pub token: Token,
}

struct Node {
    symbol: Symbol,
    previous: usize,
    next: usize,
    /// The merge with the next symbol. A queue entry that disagrees with it is stale.
    merge: Option<Merge>,
}

/// Buffers that are reused from word to word.
#[derive(Default)]
pub struct Merger {
    nodes: Vec<Node>,
    queue: BinaryHeap<Reverse<(u32, usize)>>,
}

impl Merger {
    pub fn run(
        &mut self,
        symbols: impl Iterator<Item = Symbol>,
        rank: impl Fn(&Symbol, &Symbol) -> Option<Merge>,
        mut emit: impl FnMut(&Symbol),
    ) {
        let mut symbols = symbols.peekable();
        while symbols.peek().is_some() {
            self.merge(symbols.by_ref().take(MAX_SYMBOLS), &rank);
            for node in std::iter::successors(self.nodes.first(), |node| self.nodes.get(node.next)) {
                emit(&node.symbol);
            }
        }
    }

    /// Merges the best pair, leftmost first, until none is left. Each merge costs two look-ups and a heap step.
    fn merge(&mut self, symbols: impl Iterator<Item = Symbol>, rank: impl Fn(&Symbol, &Symbol) -> Option<Merge>) {
        self.nodes.clear();
        let node = |(i, symbol): (usize, _)| Node { symbol, previous: i.wrapping_sub(1), next: i + 1, merge: None };
        self.nodes.extend(symbols.enumerate().map(node));
        for left in 0..self.nodes.len() {
            self.offer(left, &rank);
        }
        while let Some(Reverse((queued, left))) = self.queue.pop() {
            let Some(merge) = self.nodes[left].merge.filter(|merge| merge.rank == queued) else { continue };
            let right = self.nodes[left].next;
            let end = self.nodes[right].symbol.bytes.end;
            let after = self.nodes[right].next;
            self.nodes[right].merge = None;
            if let Some(node) = self.nodes.get_mut(after) {
                node.previous = left;
            }
            let node = &mut self.nodes[left];
            node.symbol.bytes.end = end;
            node.symbol.token = Some(merge.token);
            node.next = after;
            let before = node.previous;
            self.offer(before, &rank);
            self.offer(left, &rank);
        }
    }

    fn offer(&mut self, left: usize, rank: impl Fn(&Symbol, &Symbol) -> Option<Merge>) {
        let Some(node) = self.nodes.get(left) else { return };
        let merge = self.nodes.get(node.next).and_then(|right| rank(&node.symbol, &right.symbol));
        self.nodes[left].merge = merge;
        self.queue.extend(merge.map(|merge| Reverse((merge.rank, left))));
    }
}
