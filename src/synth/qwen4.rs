//! What Qwen3.8-Flash-Next has beyond Qwen3.5: streams, indexers and n-gram embeddings.

use super::{Shape, Tensors};
use crate::gguf::Value;
use crate::quant::DType;

const STREAMS: usize = 4;
const RANK: usize = 320;
const INDEX_HEADS: usize = 4;
const INDEX_DIM: usize = 128;
const NGRAM_LAYER: usize = 1;
const NGRAM_HEADS: usize = 16;
const NGRAM_WIDTH: usize = 160;
const NGRAM_TAPS: usize = 4;
/// A head's rows at the model's own vocabulary.
const NGRAM_ROWS: usize = 20_000_000;
const VOCABULARY: usize = 248_320;

impl Shape {
    /// A smaller vocabulary has fewer pairs of tokens, and so a smaller table.
    fn ngram_rows(&self) -> usize {
        NGRAM_ROWS * self.vocabulary.min(VOCABULARY).pow(2) / VOCABULARY.pow(2)
    }

    /// What reads the streams, and perhaps gates them for writing.
    pub(super) fn connection(&self, t: &mut Tensors, name: &str, is_written: bool, base: DType) {
        let all = STREAMS * self.width;
        t.norms(&[&format!("{name}_norm")], all);
        if is_written {
            t.matrix(&format!("{name}_down_inject"), base, &[all, RANK + STREAMS]);
        } else {
            t.matrix(&format!("{name}_down"), base, &[all, RANK]);
        }
        t.matrix(&format!("{name}_up"), base, &[RANK, all]);
    }

    pub(super) fn indexer(&self, t: &mut Tensors, base: DType) {
        t.matrix("indexer.q_proj", base, &[self.width, INDEX_HEADS * INDEX_DIM]);
        t.matrix("indexer.k_proj", base, &[self.width, INDEX_DIM]);
        t.norms(&["indexer.q_norm", "indexer.k_norm"], INDEX_DIM);
    }

    /// The table, and its layer's tensors.
    pub(super) fn ngrams(&self, t: &mut Tensors, base: DType) {
        if self.layers <= NGRAM_LAYER {
            return;
        }
        let name = |name: &str| format!("blk.{NGRAM_LAYER}.ple_{name}");
        let all = STREAMS * self.width;
        t.matrix("per_layer_token_embd", base, &[NGRAM_WIDTH, NGRAM_HEADS * self.ngram_rows()]);
        t.matrix(&name("key"), base, &[NGRAM_HEADS * NGRAM_WIDTH, all]);
        t.matrix(&name("value"), base, &[NGRAM_HEADS * NGRAM_WIDTH, self.width]);
        t.norms(&[&name("norm_key"), &name("norm_query"), &name("norm_conv")], all);
        t.constant(&name("conv1d.weight"), 0.25, &[NGRAM_TAPS, all]);
    }

    pub(super) fn qwen4_settings(&self) -> Vec<(&'static str, Value)> {
        let sizes = [
            ("hyper_connection.count", STREAMS),
            ("hyper_connection.low_rank", RANK),
            ("attention.indexer.head_count", INDEX_HEADS),
            ("attention.indexer.key_length", INDEX_DIM),
            ("attention.indexer.top_k", 2048),
            ("expert_shared_feed_forward_length", self.hidden),
        ];
        let ngram_sizes = [
            ("ple.ngram_size", 3),
            ("ple.heads_per_ngram", NGRAM_HEADS / 2),
            ("ple.conv_kernel", NGRAM_TAPS),
            ("ple.eos_token_id", 2),
            ("embedding_length_per_layer_input", NGRAM_WIDTH),
        ];
        let number = |(key, size): (&'static str, usize)| (key, Value::from(size as u32));
        let mut settings: Vec<_> = sizes.map(number).into();
        let blocks: Vec<u32> = (0..self.layers).map(|layer| if layer % 4 == 3 { 4 } else { 0 }).collect();
        settings.push(("attention.compress_ratios", blocks.into()));
        if self.layers > NGRAM_LAYER {
            let rows = self.ngram_rows() as u64;
            settings.extend(ngram_sizes.map(number));
            settings.extend([
                ("ple.layers", vec![NGRAM_LAYER as u32].into()),
                ("ple.layer_multipliers", vec![2_654_435_761_123_u64, 4_050_312_345_677, 7_275_717_464_591].into()),
                ("ple.head_offsets", (0..NGRAM_HEADS as u64).map(|head| head * rows).collect::<Vec<_>>().into()),
                ("ple.head_vocab_sizes", (0..NGRAM_HEADS as u64).map(|head| rows - head).collect::<Vec<_>>().into()),
            ]);
        }
        settings
    }
}
