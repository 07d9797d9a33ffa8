//! The variant of a module for dependent launch. Its PTX has the instructions that need compute capability 9.0 as marked
//! comments, so that one file serves for both.

/// As in `await_earlier_launches` in kernels/common.cuh.
const MARK: &str = "//sm_90 ";

pub struct Variant {
    pub ptx: String,
    /// The kernels that wait for earlier launches themselves, and so may be started before those have ended.
    pub waiting: Vec<String>,
}

impl Variant {
    pub fn new(ptx: String, is_dependent: bool) -> Self {
        if !is_dependent || !ptx.contains(MARK) {
            return Self { ptx, waiting: Vec::new() };
        }
        let entries = ptx.split(".entry ").skip(1).filter(|entry| entry.contains(MARK));
        let waiting = entries.filter_map(|entry| Some(entry.split_once('(')?.0.to_owned())).collect();
        Self { ptx: ptx.replace(MARK, "").replace(".target sm_80", ".target sm_90"), waiting }
    }
}
