//! The graphs of a program's recent shapes of step.

use super::driver::Graph;
use super::step::Shape;

/// Graphs take device memory, so beyond this many the one that has gone unused for longest is dropped.
pub const MAX_GRAPHS: usize = 64;

/// The most recently used comes last.
#[derive(Default)]
pub struct Graphs(Vec<(Shape, Graph)>);

impl Graphs {
    /// Counts as a use.
    pub fn get(&mut self, shape: Shape) -> Option<&Graph> {
        let at = self.0.iter().rposition(|entry| entry.0 == shape)?;
        self.0[at..].rotate_left(1);
        self.0.last().map(|entry| &entry.1)
    }

    pub fn insert(&mut self, shape: Shape, graph: Graph) {
        if self.0.len() == MAX_GRAPHS {
            self.0.remove(0);
        }
        self.0.push((shape, graph));
    }
}
