//! The shape of the tree, for a person to look at. It has sizes and no tokens.

use std::cmp::Reverse;
use std::collections::HashMap;

use serde::Serialize;

use super::tree::{NodeId, ROOT};
use super::{Cache, Namespace, Tier};
use crate::Token;
use crate::program::Group;

/// The path from where it leaves an earlier branch to a leaf.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Branch {
    pub parent: Option<usize>,
    pub start: usize,
    /// Its cells, in runs that lie in one tier. A recurrent model has no pages, and so no tier here.
    pub runs: Vec<Extent>,
    pub checkpoints: Vec<Extent>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Extent {
    pub end: usize,
    pub tier: Option<Tier>,
}

/// Where a prompt leaves the tree.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Location {
    /// The branch of the outline in which it does, unless that is among those left out.
    pub branch: Option<usize>,
    pub tokens: usize,
}

impl Cache {
    /// At most `most` branches, the most recently used first, and the number that there are.
    pub fn outline(&self, most: usize) -> (Vec<Branch>, usize) {
        let leaves = self.leaves_by_use();
        let mut drawn = HashMap::<NodeId, usize>::new();
        let mut branches = Vec::new();
        for &leaf in leaves.iter().take(most) {
            let own: Vec<_> = self.way_up(leaf).take_while(|node| !drawn.contains_key(node)).collect();
            let first = &self.tree[own[own.len() - 1]];
            let parent = drawn.get(&first.parent()).copied();
            let start = first.start;
            let mut branch = Branch { parent, start, runs: Vec::new(), checkpoints: Vec::new() };
            for &node in own.iter().rev() {
                drawn.insert(node, branches.len());
                let end = self.tree[node].end();
                let tier = self.slowest(node, |kind| kind == Group::Full);
                let tier = tier.or_else(|| self.slowest(node, |kind| matches!(kind, Group::Window(_))));
                branch.runs.pop_if(|run| run.tier == tier);
                branch.runs.push(Extent { end, tier });
                let kept = self.tree[node].mark.and(self.slowest(node, |kind| kind != Group::Full));
                branch.checkpoints.extend(kept.map(|tier| Extent { end, tier: Some(tier) }));
            }
            branches.push(branch);
        }
        (branches, leaves.len())
    }

    /// In the outline of at most `most` branches. Absent if not even the first token is in the tree.
    pub fn locate(&self, most: usize, namespace: Namespace, tokens: &[Token]) -> Option<Location> {
        let (path, matched) = self.tree.walk(namespace, tokens);
        let last = *path.last()?;
        let passes_last = |leaf| self.way_up(leaf).any(|node| node == last);
        Some(Location { branch: self.leaves_by_use().into_iter().take(most).position(passes_last), tokens: matched })
    }

    fn leaves_by_use(&self) -> Vec<NodeId> {
        let mut leaves = self.tree.nodes();
        leaves.retain(|&node| self.tree.is_leaf(node));
        leaves.sort_by_key(|&node| Reverse((self.tree[node].used, self.tree[node].end())));
        leaves
    }

    /// A node and those above it, without the root.
    fn way_up(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(node), |&node| Some(self.tree[node].parent())).take_while(|&node| node != ROOT)
    }

    /// The slowest tier among a node's blobs for some kinds of group, unless one of them is gone.
    fn slowest(&self, node: NodeId, wanted: impl Fn(Group) -> bool) -> Option<Tier> {
        let tier = |(group, _)| Some(self.place(self.blob(node, group)?)?.tier());
        self.groups().filter(|(_, kind)| wanted(*kind)).map(tier).collect::<Option<Vec<_>>>()?.into_iter().max()
    }
}
