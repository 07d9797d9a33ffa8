//! The cache's pages. They have the portable layout, except that each head's keys are transposed, so that a vector
//! holds one dimension of many cells: `[head_dim][cell]` for floats, and for each quantised block the cells'
//! scales, then `[byte][cell]`. Layers that are read sparsely keep each key in one piece. A scan's state
//! is transposed in tiles.

use memmap2::MmapMut;

use super::memory::{self, Shared};
use super::state_tiles::Layout;
use crate::backend::Limits;
use crate::error::Result;
use crate::program::{Attend, CacheSpec, CacheType, OpKind, PAGE_CELLS, PageId, Program, Span};
use crate::quant::DType;

pub struct Pools {
    spec: CacheSpec,
    types: CacheType,
    /// Each group's memory and page size.
    groups: Vec<(MmapMut, usize)>,
    /// Where each layer's K and V start in a page.
    starts: Vec<[usize; 2]>,
    /// The states that scans keep, by their index.
    scans: Vec<(usize, Layout)>,
    /// For each layer, whether its keys are transposed.
    transposed: Vec<bool>,
}

/// The offset and size of each field of a key, which is the unit of transposition.
pub fn key_fields(dtype: DType, head_dim: usize) -> impl Iterator<Item = (usize, usize)> {
    let blocks = (0..dtype.row_bytes(head_dim)).step_by(dtype.block_bytes());
    blocks.flat_map(move |at| std::iter::once((at, 2)).chain((at + 2..at + dtype.block_bytes()).map(|at| (at, 1))))
}

impl Pools {
    pub fn new(program: &Program, limits: &Limits, lanes: usize) -> Result<Self> {
        let spec = &program.cache;
        let types = limits.cache_type;
        let pool = |(group, pages): (usize, &usize)| {
            let size = spec.page_bytes(group, types);
            Ok((memory::reserve(pages.saturating_mul(size).min(isize::MAX as usize), "the cache")?, size))
        };
        let groups = limits.pages.iter().enumerate().map(pool).collect::<Result<_>>()?;
        let starts =
            (0..spec.layers.len()).map(|layer| spec.layer_bytes(layer, types).map(|half| half.start)).collect();
        let scans = program.ops.iter().filter_map(|op| match &op.kind {
            OpKind::Scan(op) => Some((op.state, Layout::of(op, lanes))),
            _ => None,
        });
        let mut transposed: Vec<bool> = spec.layers.iter().map(|layer| layer.block == 1).collect();
        for op in &program.ops {
            if let OpKind::Attend(Attend { layer, sparse: Some(_), .. }) = op.kind {
                transposed[layer] = false;
            }
        }
        Ok(Self { spec: spec.clone(), types, groups, starts, scans: scans.collect(), transposed })
    }

    pub fn copy(&mut self, group: usize, from: PageId, to: PageId) {
        let (memory, size) = &mut self.groups[group];
        memory.copy_within(from.index() * *size..(from.index() + 1) * *size, to.index() * *size);
    }

    pub fn read(&self, group: usize, pages: &[PageId], out: &mut [u8]) {
        let (memory, size) = &self.groups[group];
        for (page, out) in pages.iter().zip(out.chunks_mut(*size)) {
            convert::<true>(
                &self.spec,
                self.types,
                &self.scans,
                &self.transposed,
                group,
                &memory[page.index() * size..][..*size],
                out,
            );
        }
    }

    pub fn write(&mut self, group: usize, pages: &[PageId], data: &[u8]) {
        let (memory, size) = &mut self.groups[group];
        for (page, data) in pages.iter().zip(data.chunks(*size)) {
            convert::<false>(
                &self.spec,
                self.types,
                &self.scans,
                &self.transposed,
                group,
                data,
                &mut memory[page.index() * *size..][..*size],
            );
        }
    }

    pub fn layer(&mut self, layer: usize) -> Layer<'_> {
        self.layers(layer, None).0
    }

    pub fn layers(&mut self, first: usize, second: Option<usize>) -> (Layer<'_>, Option<Layer<'_>>) {
        let mut found = [None; 2];
        for (group, (memory, page_bytes)) in self.groups.iter_mut().enumerate() {
            let memory = Shared::new(memory);
            for (found, layer) in found.iter_mut().zip([Some(first), second]) {
                let Some(layer) = layer.filter(|&layer| self.spec.layers[layer].group == group) else { continue };
                let shape = self.spec.layers[layer];
                let dtypes = shape.dtypes(self.types);
                *found = Some(Layer {
                    shape,
                    group: self.spec.groups[group],
                    dtypes,
                    is_transposed: self.transposed[layer],
                    memory,
                    page_bytes: *page_bytes,
                    starts: self.starts[layer],
                    head_bytes: dtypes.map(|dtype| shape.page_entries() * dtype.row_bytes(shape.head_dim)),
                });
            }
        }
        (found[0].expect("every layer has a group"), found[1])
    }

    pub fn state(&mut self, state: usize) -> State<'_> {
        let group = self.spec.recurrent_group().expect("a program with states has a recurrent group");
        let (memory, page_bytes) = &mut self.groups[group];
        let start = self.spec.state_floats(state).start;
        State { memory: Shared::new(bytemuck::cast_slice_mut(memory)), page_floats: *page_bytes / 4, start }
    }
}

/// Copies a page to or from its portable form.
fn convert<const TO_PORTABLE: bool>(
    spec: &CacheSpec,
    types: CacheType,
    scans: &[(usize, Layout)],
    transposed: &[bool],
    group: usize,
    from: &[u8],
    to: &mut [u8],
) {
    to.copy_from_slice(from);
    for (state, layout) in scans.iter().filter(|_| spec.recurrent_group() == Some(group)) {
        let floats = spec.state_floats(*state);
        layout.convert::<TO_PORTABLE>(&from.as_chunks().0[floats.clone()], &mut to.as_chunks_mut().0[floats]);
    }
    for (index, layer) in
        spec.layers.iter().enumerate().filter(|&(index, layer)| layer.group == group && transposed[index])
    {
        let [keys, _] = spec.layer_bytes(index, types);
        let key_bytes = types.k.row_bytes(layer.head_dim);
        let heads = from[keys.clone()].chunks(PAGE_CELLS * key_bytes).zip(to[keys].chunks_mut(PAGE_CELLS * key_bytes));
        for (from, to) in heads {
            key_fields(types.k, layer.head_dim).for_each(|(at, size)| {
                for cell in 0..PAGE_CELLS {
                    let own = at * PAGE_CELLS + cell * size;
                    let portable = cell * key_bytes + at;
                    let (source, target) = if TO_PORTABLE { (own, portable) } else { (portable, own) };
                    (to[target], to[target + size - 1]) = (from[source], from[source + size - 1]);
                }
            });
        }
    }
}

/// Indices into a [`Layer`]'s pairs.
pub const KEYS: usize = 0;
pub const VALUES: usize = 1;

/// One attention layer's part of every page.
#[derive(Clone, Copy)]
pub struct Layer<'a> {
    pub shape: crate::program::KvLayer,
    pub group: crate::program::Group,
    pub dtypes: [DType; 2],
    pub head_bytes: [usize; 2],
    pub is_transposed: bool,
    memory: Shared<'a, u8>,
    page_bytes: usize,
    starts: [usize; 2],
}

impl<'a> Layer<'a> {
    /// One head's keys or values in the page that holds `cell`.
    #[inline(always)]
    pub fn head(&self, span: &Span, half: usize, head: usize, cell: usize) -> Shared<'a, u8> {
        let page = span.tables[self.shape.group].page_of(cell);
        let start = page.index() * self.page_bytes + self.starts[half] + head * self.head_bytes[half];
        self.memory.slice(start..start + self.head_bytes[half])
    }

    /// One head's value in a cell, or its key if those are not transposed. In a compressed layer, the cell's entry.
    #[inline(always)]
    fn cell(&self, span: &Span, half: usize, head: usize, cell: usize) -> (Shared<'a, u8>, usize) {
        let shift = self.shape.entry_cells().trailing_zeros();
        let bytes = (self.head_bytes[half] << shift) / PAGE_CELLS;
        let start = ((cell % PAGE_CELLS) >> shift) * bytes;
        (self.head(span, half, head, cell).slice(start..start + bytes), bytes)
    }

    /// The same, to read.
    ///
    /// # Safety
    /// Nothing may write the cell while the result lives.
    #[inline(always)]
    pub unsafe fn read(&self, span: &Span, half: usize, head: usize, cell: usize) -> &'a [u8] {
        let (memory, bytes) = self.cell(span, half, head, cell);
        // SAFETY: passed on to the caller.
        unsafe { memory.read(0, bytes) }
    }

    /// The same, to write.
    ///
    /// # Safety
    /// Nothing else may use the cell while the result lives.
    #[inline(always)]
    pub unsafe fn write(&self, span: &Span, half: usize, head: usize, cell: usize) -> &'a mut [u8] {
        let (memory, bytes) = self.cell(span, half, head, cell);
        // SAFETY: passed on to the caller.
        unsafe { memory.write(0, bytes) }
    }
}

/// One recurrent state's part of every page.
#[derive(Clone, Copy)]
pub struct State<'a> {
    memory: Shared<'a, f32>,
    page_floats: usize,
    start: usize,
}

impl<'a> State<'a> {
    /// Part of the state that a span leaves behind, holding for now what the span starts from.
    ///
    /// # Safety
    /// One task at most may ask for these floats of this span.
    pub unsafe fn begin(&self, span: &Span, start: usize, len: usize) -> &'a mut [f32] {
        let slots = span.state.expect("a span of a recurrent program has state slots");
        let at = |page: PageId| page.index() * self.page_floats + self.start + start;
        // SAFETY: no other span reads or writes the page that this one writes.
        let state = unsafe { self.memory.write(at(slots.to), len) };
        match slots.from {
            None => state.fill(0.0),
            // SAFETY: no span writes a page that another starts from.
            Some(from) if from != slots.to => state.copy_from_slice(unsafe { self.memory.read(at(from), len) }),
            Some(_) => {}
        }
        state
    }
}
