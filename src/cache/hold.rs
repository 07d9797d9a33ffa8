//! The device pages of a running sequence: growing them, and publishing them to the tree.

use super::tree::NodeId;
use super::{Action, Cache, Mark, Namespace, SlotId};
use crate::Token;
use crate::program::{Group, PAGE_CELLS, PageId, PageTable, StateSlots};

/// It must go back through [`Cache::release`].
#[derive(Debug, Clone)]
pub struct Hold {
    pub(super) cells: usize,
    /// One for each group; the recurrent group's is empty.
    pub(super) tables: Vec<PageTable>,
    pub(super) state: Option<PageId>,
    /// The state that the step in flight starts from, if it ends in another.
    previous_state: Option<PageId>,
    /// Whether this sequence is the one that may add cells to its last pages.
    owns_tail: bool,
}

impl Hold {
    pub(super) fn new(cells: usize, tables: Vec<PageTable>) -> Self {
        Self { cells, tables, state: None, previous_state: None, owns_tail: false }
    }

    /// The number of tokens computed.
    pub fn cells(&self) -> usize {
        self.cells
    }

    pub(super) fn pages(&self, recurrent: Option<usize>) -> impl Iterator<Item = (usize, PageId)> + '_ {
        let paged =
            self.tables.iter().enumerate().flat_map(|(group, table)| table.pages.iter().map(move |&id| (group, id)));
        paged.chain(self.state.into_iter().chain(self.previous_state).filter_map(move |id| Some((recurrent?, id))))
    }

    fn must_copy_tail(&self, group: usize) -> bool {
        !self.owns_tail && !self.cells.is_multiple_of(PAGE_CELLS) && !self.tables[group].pages.is_empty()
    }

    /// The new pages that a full or window group needs to reach `cells`.
    pub(super) fn pages_to_reach(&self, group: usize, cells: usize) -> usize {
        let table = &self.tables[group];
        cells.div_ceil(PAGE_CELLS) - table.first - table.pages.len() + usize::from(self.must_copy_tail(group))
    }
}

impl Cache {
    pub(super) fn full_group(&self) -> Option<usize> {
        self.groups().find(|(_, group)| *group == Group::Full).map(|(index, _)| index)
    }

    /// The full pages that no sequence holds. The other pools are sized so that they never run out.
    pub fn available_pages(&self) -> usize {
        self.full_group().map_or(usize::MAX, |group| self.store.available(group))
    }

    /// The new full pages that a sequence needs to reach `cells`.
    pub fn pages_to_reach(&self, hold: &Hold, cells: usize) -> usize {
        self.full_group().map_or(0, |group| hold.pages_to_reach(group, cells))
    }

    /// Makes room for `rows` more cells and returns the tables and state slots of their span. The caller has seen
    /// that [`Self::available_pages`] allows it.
    pub fn extend(&mut self, hold: &mut Hold, rows: usize) -> (Vec<PageTable>, Option<StateSlots>) {
        let mut slots = None;
        for group in 0..hold.tables.len() {
            if self.group(group) == Group::Recurrent {
                let from = hold.state;
                if from.is_none_or(|state| self.store.is_shared(group, state)) {
                    hold.previous_state = hold.state.replace(self.allocate(group));
                }
                slots = hold.state.map(|to| StateSlots { from, to });
                continue;
            }
            if hold.must_copy_tail(group) {
                let from = hold.tables[group].pages.pop().expect("there is a tail");
                let to = self.allocate(group);
                self.store.actions.push(Action::Copy { group, from, to });
                self.store.release(group, from);
                hold.tables[group].pages.push(to);
            }
            let table = &mut hold.tables[group];
            while (table.first + table.pages.len()) * PAGE_CELLS < hold.cells + rows {
                table.pages.push(self.allocate(group));
            }
        }
        hold.owns_tail = true;
        (hold.tables.clone(), slots)
    }

    /// Takes note that the step has computed all of `tokens`, publishes what is worth it, and lets go of window pages
    /// that have fallen behind. A recurrent sequence's only checkpoint can be at the end of `tokens`.
    pub fn advance(
        &mut self,
        hold: &mut Hold,
        namespace: Namespace,
        tokens: &[Token],
        slot: SlotId,
        checkpoints: &[(usize, Mark)],
    ) {
        let fills_a_page = hold.cells / PAGE_CELLS < tokens.len() / PAGE_CELLS;
        if fills_a_page || !checkpoints.is_empty() {
            let path = self.publish(hold, namespace, tokens, slot, checkpoints);
            self.rank_path(&path, hold.cells);
        }
        self.settle(hold, tokens.len());
    }

    /// Takes note that a hold has `cells`, without publishing them, and lets go of every page that it needs no more.
    pub fn settle(&mut self, hold: &mut Hold, cells: usize) {
        hold.cells = cells;
        self.release_previous_state(hold);
        for (group, table) in hold.tables.iter_mut().enumerate() {
            // Rejected drafts may have had pages of their own.
            let reached = (cells.div_ceil(PAGE_CELLS) - table.first).min(table.pages.len());
            for page in table.pages.drain(reached..) {
                self.store.release(group, page);
            }
            let behind = self.group(group).first_visible(cells) / PAGE_CELLS - table.first;
            for page in table.pages.drain(..behind) {
                self.store.release(group, page);
            }
            table.first += behind;
        }
    }

    fn release_previous_state(&mut self, hold: &mut Hold) {
        if let Some((group, state)) = self.recurrent_group().zip(hold.previous_state.take()) {
            self.store.release(group, state);
        }
    }

    /// Returns the path of `tokens`, for the caller to rank.
    fn publish(
        &mut self,
        hold: &Hold,
        namespace: Namespace,
        tokens: &[Token],
        slot: SlotId,
        checkpoints: &[(usize, Mark)],
    ) -> Vec<NodeId> {
        let mut path = self.tree.insert(namespace, tokens, &mut self.store);
        for &(position, mark) in checkpoints {
            self.mark(&mut path, position, mark);
        }
        self.touch(&path, slot);
        for length in 1..=path.len() {
            let end = self.tree[path[length - 1]].end();
            let ends_page = self.tree[path[length - 1]].ends_page();
            for (group, table) in hold.tables.iter().enumerate().filter(|_| ends_page || length == path.len()) {
                let index = ((end - 1) / PAGE_CELLS).checked_sub(table.first);
                if let Some(&page) = index.and_then(|index| table.pages.get(index)) {
                    self.offer(&path[..length], group, |store| store.on_page(group, page, end));
                }
            }
        }
        if let Some((group, state)) = self.recurrent_group().zip(hold.state).filter(|_| !checkpoints.is_empty()) {
            self.offer(&path, group, |store| store.on_page(group, state, tokens.len()));
        }
        path
    }

    /// Makes `position` on a path a checkpoint, and returns how many of the path's nodes lie before it.
    pub(super) fn mark(&mut self, path: &mut Vec<NodeId>, position: usize, mark: Mark) -> usize {
        let length = self.tree.cut(path, position, &mut self.store);
        if let Some(&node) = path[..length].last().filter(|_| self.needs_checkpoints()) {
            self.tree[node].mark = self.tree[node].mark.max(Some(mark));
            self.tree.changed.insert(node);
        }
        length
    }

    /// A second hold on the same cells.
    pub fn fork(&mut self, hold: &Hold) -> Hold {
        Hold { owns_tail: false, ..self.trial(hold) }
    }

    /// As [`Self::fork`], for a hold that does not grow until this one is released, so they can share a last page.
    pub fn trial(&mut self, hold: &Hold) -> Hold {
        for (group, page) in hold.pages(self.recurrent_group()) {
            self.store.hold(group, page);
        }
        hold.clone()
    }

    /// A trial on the `cells` that a hold has after its step, which is already submitted. A device takes calls in order, so
    /// the state that this step starts from can be given out again, and a sequence never needs more than two.
    pub fn after_step(&mut self, hold: &mut Hold, cells: usize) -> Hold {
        self.release_previous_state(hold);
        let mut trial = self.trial(hold);
        self.settle(&mut trial, cells);
        trial
    }

    /// Leaves a sequence's cells in the tree, with a checkpoint at their end. The last message of its prompt ends at
    /// `history`.
    pub fn commit(&mut self, hold: Hold, namespace: Namespace, tokens: &[Token], slot: SlotId, history: usize) {
        self.tick();
        let path = self.publish(&hold, namespace, &tokens[..hold.cells], slot, &[(hold.cells, Mark::Boundary)]);
        self.space_checkpoints(&path, history);
        self.rank_path(&path, hold.cells);
        self.queue_for_disk(namespace, &tokens[..hold.cells]);
        self.release(hold);
    }

    /// Lets go of a sequence's pages. What it has not published is lost.
    pub fn release(&mut self, hold: Hold) {
        for (group, page) in hold.pages(self.recurrent_group()) {
            self.store.release(group, page);
        }
    }
}
