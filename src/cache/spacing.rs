//! Drops the recurrent states that a conversation has left behind, where they lie too close to repay their size.

use super::store::Removal;
use super::tree::NodeId;
use super::{CHECKPOINT_INTERVAL, Cache, Mark};

/// The checkpoints before a prompt's last message boundary that always stay. They are those of the last turn.
const RECENT_CHECKPOINTS: usize = 3;
/// More ways than this do not part by chance.
const MOST_REPLIES: usize = 16;

impl Cache {
    /// A sequence has ended on `path`. Its messages end at `history`, and its reply and that reply's header follow.
    pub(super) fn space_checkpoints(&mut self, path: &[NodeId], history: usize) {
        let Some(group) = self.recurrent_group() else { return };
        for &node in path {
            self.tree[node].is_reply = self.tree[node].start >= history;
        }
        let is_boundary = |&index: &usize| {
            let node = &self.tree[path[index]];
            node.end() < history && node.mark == Some(Mark::Boundary)
        };
        let Some(recent) = (0..path.len()).rev().filter(is_boundary).nth(RECENT_CHECKPOINTS - 1) else { return };
        // The first position at which another checkpoint is worth keeping.
        let mut next = self.config.checkpoint_spacing;
        for &node in &path[..recent] {
            let end = self.tree[node].end();
            let children = self.tree[node].children();
            let is_crowded = children.len() > MOST_REPLIES;
            let (mut replies, prompts): (Vec<_>, Vec<_>) =
                children.take(MOST_REPLIES).partition(|&child| self.tree[child].is_reply);
            if !is_crowded && prompts.len() <= 1 && end < next {
                self.drop_checkpoint(node, group);
            } else if self.tree[node].mark == Some(Mark::Boundary) && self.blob(node, group).is_some() {
                next = end + self.config.checkpoint_spacing;
            }
            // These are replies that the client has since written differently, as by leaving out their reasoning.
            while let Some(reply) = replies.pop() {
                if self.tree[reply].is_reply && self.tree[reply].end() < next {
                    self.drop_checkpoint(reply, group);
                    replies.extend(self.tree[reply].children().take(MOST_REPLIES));
                }
            }
        }
    }

    /// The evenly spaced ones stay, and so does one at which an idle slot may end.
    fn drop_checkpoint(&mut self, node: NodeId, group: usize) {
        let end = self.tree[node].end();
        let is_boundary = self.tree[node].mark == Some(Mark::Boundary) && !end.is_multiple_of(CHECKPOINT_INTERVAL);
        if !is_boundary || self.idle.values().any(|slot| slot.cells == end) {
            return;
        }
        self.tree[node].mark = None;
        self.tree.changed.insert(node);
        if let Some(state) = self.tree[node].blobs[group].take() {
            self.store.unlink(state, Removal::Superseded);
        }
    }
}
