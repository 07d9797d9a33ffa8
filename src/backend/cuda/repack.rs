//! Reorders a weight's bits, without loss, into the slabs and records that kernels/weights.cuh describes.

use half::f16;

use crate::quant::{DType, Unpacked, e4m3_magnitude};

/// Weights in a unit, which one lane decodes.
const UNIT: usize = 32;
pub const GROUP_ROWS: usize = 8;
pub const SLAB_COLUMNS: usize = 4 * UNIT;

/// The sizes of one type's packed form.
#[derive(Clone, Copy)]
pub struct Format {
    dtype: DType,
    /// Bytes in a unit's record.
    pub record: usize,
    /// Where a 256-weight block has the f16 scales that are its header, and their size.
    header: (usize, usize),
}

impl Format {
    pub fn of(dtype: DType) -> Self {
        use DType::*;
        let (record, header) = match dtype {
            F32 | F16 | BF16 | Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q8_0 | IQ4_NL | MXFP4 => (dtype.row_bytes(UNIT), (0, 0)),
            NVFP4 => (18, (0, 0)),
            Q1_0 => (6, (0, 0)),
            Q2_0 => (10, (0, 0)),
            Q2_K => (10, (80, 4)),
            Q3_K => (14, (108, 2)),
            Q4_K => (18, (0, 4)),
            Q5_K => (22, (0, 4)),
            Q6_K => (26, (208, 2)),
            IQ1_S => (6, (0, 2)),
            IQ1_M => (7, (48, 2)),
            IQ2_XXS => (8, (0, 2)),
            IQ2_XS => (9, (0, 2)),
            IQ2_S => (10, (0, 2)),
            IQ3_XXS => (12, (0, 2)),
            IQ3_S => (14, (0, 2)),
            IQ4_XS => (17, (0, 2)),
            TQ1_0 => (7, (52, 2)),
            TQ2_0 => (8, (64, 2)),
        };
        Self { dtype, record, header }
    }

    /// The bytes of one group's slabs, and of its headers.
    pub fn group_bytes(self, cols: usize) -> (usize, usize) {
        (cols.div_ceil(SLAB_COLUMNS) * 32 * self.record, cols / 256 * GROUP_ROWS * self.header.1)
    }

    /// Packs one of a group's rows. What no row fills stays zero, which decodes to weights of zero.
    pub fn pack_row(self, row: &[u8], index: usize, slabs: &mut [u8], headers: &mut [u8]) {
        let mut record = Record { bytes: [0; 128], length: 0 };
        let mut place = |record: &mut Record, unit: usize| {
            record.scatter(&mut slabs[unit / 4 * 32 * self.record..], self.record, 4 * index + unit % 4);
        };
        if self.dtype.is_float() {
            for (unit, values) in row.chunks(self.record).enumerate() {
                place(record.put(values), unit);
            }
            return;
        }
        let units = self.dtype.block_len() / UNIT;
        let mut unpacked = Unpacked::default();
        for (at, block) in row.chunks_exact(self.dtype.block_bytes()).enumerate() {
            let header = self.header_of(block);
            let size = self.header.1;
            headers[(at * GROUP_ROWS + index) * size..][..size].copy_from_slice(&header.to_le_bytes()[..size]);
            unpacked.read(self.dtype, block);
            for unit in 0..units {
                self.describe(&mut record, block, &unpacked, header, unit);
                place(&mut record, at * units + unit);
            }
        }
    }

    fn header_of(self, block: &[u8]) -> u32 {
        let (at, size) = self.header;
        match self.dtype {
            DType::IQ1_M => (0..4).map(|i| u32::from(block[at + 2 * i + 1] >> 4) << (4 * i)).sum(),
            _ => block[at..at + size].iter().rfold(0, |header, &byte| header << 8 | u32::from(byte)),
        }
    }

    /// Writes the record of a block's unit `u`. `quant::Unpacked` says what the block's bytes are.
    fn describe(self, record: &mut Record, b: &[u8], unpacked: &Unpacked, header: u32, u: usize) {
        use DType::*;
        let codes = |zero: u8| -> [u32; 8] {
            bytemuck::cast(std::array::from_fn::<u8, UNIT, _>(|i| {
                (unpacked.codes[UNIT * u + i] as u8).wrapping_add(zero)
            }))
        };
        // Each of these is one of the header's scales times a small integer, exactly.
        let [d, dmin] = [header, header >> 16].map(|bits| f16::from_bits(bits as u16));
        let scale = |half: usize| (unpacked.scales[2 * u + half] / d.to_f32()) as i8 as u8;
        let min = || (unpacked.mins[2 * u] / dmin.to_f32()) as u8;
        let own = |start: usize, size: usize| &b[start + size * u..][..size];
        match self.dtype {
            F32 | F16 | BF16 => unreachable!("floats have no blocks"),
            Q4_0 => record.plane::<4>(codes(8), 0).put(&b[..2]),
            Q4_1 => record.plane::<4>(codes(0), 0).put(&b[..4]),
            Q5_0 => record.five_bits(codes(16)).put(&b[..2]),
            Q5_1 => record.five_bits(codes(0)).put(&b[..4]),
            Q8_0 => record.put(bytemuck::bytes_of(&codes(128))).put(&b[..2]),
            Q2_K => record.plane::<2>(codes(0), 0).put(own(0, 2)),
            Q3_K => record.plane::<2>(codes(4), 0).plane::<1>(codes(4), 2).put(&[scale(0), scale(1)]),
            Q4_K => record.plane::<4>(codes(0), 0).put(&[scale(0), min()]),
            Q5_K => record.five_bits(codes(0)).put(&[scale(0), min()]),
            Q6_K => record.plane::<4>(codes(32), 0).plane::<2>(codes(32), 4).put(&[scale(0), scale(1)]),
            IQ4_NL => record.nibbles_in_order(&b[2..]).put(&b[..2]),
            IQ4_XS => record.nibbles_in_order(own(8, 16)).put(&[scale(0)]),
            MXFP4 => record.nibbles_in_order(&b[1..]).put(&b[..1]),
            NVFP4 => {
                let nibble = |i: usize| (own(4, 16)[i / 16 * 8 + i % 8] >> (i / 8 % 2 * 4)) & 15;
                record.nibbles(nibble).put(&[0, 1].map(|half| e4m3_magnitude(b[2 * u + half])))
            }
            Q1_0 => record.plane::<1>(codes(1), 1).put(&b[..2]),
            Q2_0 => record.plane::<2>(codes(1), 0).put(&b[..2]),
            IQ1_S => record.put(own(2, 4)).put(own(34, 2)),
            IQ1_M => {
                let scales = u16::from_le_bytes([b[48 + u / 2 * 2], b[49 + u / 2 * 2]]) >> (u % 2 * 6);
                record.put(own(0, 4)).put(own(32, 2)).put(&[scales as u8])
            }
            IQ2_XXS => record.put(own(2, 8)),
            IQ2_XS => record.put(own(2, 8)).put(own(66, 1)),
            IQ2_S => record.put(own(2, 4)).put(own(34, 4)).put(own(66, 1)).put(own(74, 1)),
            IQ3_XXS => record.put(own(2, 8)).put(own(66, 4)),
            IQ3_S => record.put(own(2, 8)).put(own(74, 4)).put(own(66, 1)).put(&[scale(0)]),
            TQ1_0 => record.trits(bytemuck::cast(codes(1))),
            TQ2_0 => record.plane::<2>(codes(1), 0),
        };
    }
}

/// A unit's record, while it is written.
struct Record {
    bytes: [u8; 128],
    length: usize,
}

impl Record {
    #[inline]
    fn put(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes[self.length..][..bytes.len()].copy_from_slice(bytes);
        self.length += bytes.len();
        self
    }

    /// `BITS` bits of every code, from bit `shift`. A shift and a mask give back four neighbouring codes.
    #[inline]
    fn plane<const BITS: usize>(&mut self, codes: [u32; 8], shift: usize) -> &mut Self {
        let mut words = [0_u32; BITS];
        for (j, four) in codes.into_iter().enumerate() {
            words[j * BITS / 8] |= ((four >> shift) & (((1 << BITS) - 1) * 0x0101_0101)) << (j * BITS % 8);
        }
        self.put(bytemuck::cast_slice(&words))
    }

    #[inline]
    fn five_bits(&mut self, codes: [u32; 8]) -> &mut Self {
        self.plane::<4>(codes, 0).plane::<1>(codes, 4)
    }

    /// A file has weight i in byte i and weight i + 16 above it. In order, the nibbles can select bytes of a table.
    fn nibbles_in_order(&mut self, bytes: &[u8]) -> &mut Self {
        self.nibbles(|i| (bytes[i % 16] >> (i / 16 * 4)) & 15)
    }

    fn nibbles(&mut self, nibble: impl Fn(usize) -> u8) -> &mut Self {
        self.put(&std::array::from_fn::<u8, 16, _>(|i| nibble(2 * i) | nibble(2 * i + 1) << 4))
    }

    fn trits(&mut self, codes: [[u8; 4]; 8]) -> &mut Self {
        let number = |byte: usize| codes[..5].iter().fold(0, |number, four| 3 * number + u32::from(four[byte]));
        let fields = |j: usize| codes[j].iter().rfold(0, |fields, code| fields << 2 | code);
        self.put(&[0, 1, 2, 3].map(|byte| (number(byte) * 256).div_ceil(243) as u8)).put(&[5, 6, 7].map(fields))
    }

    /// Moves the record, padded to `size`, to a lane's places in a slab.
    #[inline]
    fn scatter(&mut self, slab: &mut [u8], size: usize, lane: usize) {
        self.bytes[self.length..size].fill(0);
        self.length = 0;
        let mut at = 0;
        for piece in [16, 8, 4, 2, 1] {
            while at + piece <= size {
                slab[32 * at + piece * lane..][..piece].copy_from_slice(&self.bytes[at..at + piece]);
                at += piece;
            }
        }
    }
}
