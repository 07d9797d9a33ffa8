//! The CPU under another name, which changes each program before it loads it.

use crate::backend::select::DeviceId;
use crate::backend::{Backend, Device, DeviceInfo, Limits};
use crate::error::Result;
use crate::program::Program;

pub struct Faulty {
    cpu: Box<dyn Device>,
    plant: Box<dyn Fn(&mut Program) + Send>,
}

impl Faulty {
    pub fn new(plant: impl Fn(&mut Program) + Send + 'static) -> Self {
        Self { cpu: DeviceId::Cpu.open(Some(1)).unwrap(), plant: Box::new(plant) }
    }
}

impl Device for Faulty {
    fn info(&self) -> &DeviceInfo {
        self.cpu.info()
    }

    fn rounds_to_bf16(&self) -> bool {
        self.cpu.rounds_to_bf16()
    }

    fn free_memory(&self) -> Option<u64> {
        None
    }

    fn load(&self, program: &Program, limits: &Limits) -> Result<Box<dyn Backend>> {
        let mut program = program.clone();
        (self.plant)(&mut program);
        self.cpu.load(&program, limits)
    }
}
