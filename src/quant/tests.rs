use super::*;
use crate::gguf::Gguf;
use crate::testing::fixture;

fn decoded(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![f32::NAN; bytes.len() / dtype.block_bytes() * dtype.block_len()];
    decode(dtype, bytes, &mut values);
    values
}

fn rms(values: impl ExactSizeIterator<Item = f32>) -> f32 {
    let len = values.len() as f32;
    (values.map(|value| value * value).sum::<f32>() / len).sqrt()
}

#[test]
fn every_type_decodes_exactly_to_its_expected_tensor() {
    let file = Gguf::open(&fixture("blocks.gguf")).unwrap();
    assert_eq!(file.tensors().len(), 2 * (DType::ALL.len() - 1));
    for &dtype in DType::ALL.iter().filter(|&&dtype| dtype != DType::F32) {
        let (tensor, expected) =
            (file.tensor(dtype.name()).unwrap(), file.tensor(&format!("{dtype}.expected")).unwrap());
        assert_eq!(tensor.dtype, dtype);
        assert!(decoded(dtype, &tensor.data) == decoded(DType::F32, &expected.data), "{dtype}");
    }
}

#[test]
fn encoding_stays_within_the_rounding_error_of_the_type() {
    let values = decoded(DType::F32, &random(DType::F32, 4096, 1.0, &mut fastrand::Rng::with_seed(1)));
    let bounds = [(DType::F32, 0.0), (DType::F16, 3e-4), (DType::BF16, 2e-3), (DType::Q8_0, 5e-3), (DType::Q4_0, 0.08)];
    for (dtype, bound) in bounds {
        let mut bytes = vec![7];
        encode(dtype, &values, &mut bytes).unwrap();
        let error = rms(decoded(dtype, &bytes[1..]).iter().zip(&values).map(|(a, b)| a - b));
        assert!(bytes[0] == 7 && error <= bound, "{dtype}: {error}");

        bytes.clear();
        encode(dtype, &[0.0; 32], &mut bytes).unwrap();
        assert_eq!(decoded(dtype, &bytes), [0.0; 32]);
    }
}

#[test]
fn encoding_refuses_partial_blocks_and_read_only_types() {
    assert!(encode(DType::Q8_0, &[0.0; 33], &mut Vec::new()).unwrap_err().to_string().contains("whole number"));
    assert!(encode(DType::Q4_K, &[0.0; 256], &mut Vec::new()).unwrap_err().to_string().contains("cannot write"));
}

#[test]
fn random_blocks_have_the_rms_asked_for_and_no_bias() {
    let mut rng = fastrand::Rng::with_seed(2);
    for &dtype in DType::ALL {
        for target in [0.02, 1.0] {
            let values = decoded(dtype, &random(dtype, 1 << 16, target, &mut rng));
            let ratio = rms(values.iter().copied()) / target;
            let mean = values.iter().sum::<f32>() / values.len() as f32 / target;
            assert!((0.8..1.25).contains(&ratio) && mean.abs() < 0.1, "{dtype}: RMS ratio {ratio}, mean {mean}");
        }
    }
}
