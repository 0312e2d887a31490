//! A Llama with made-up weights answers prompts of several lengths. Its cache of keys and values grows with each token.

use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::{Init, VarBuilder, var_builder::SimpleBackend};
use candle_transformers::models::llama::{Cache, Config, Llama};
use std::time::Instant;

const BATCH: usize = 16;

struct MadeUp;

impl SimpleBackend for MadeUp {
    fn get(&self, shape: Shape, name: &str, _: Init, kind: DType, device: &Device) -> candle_core::Result<Tensor> {
        if name.contains("norm") {
            return Tensor::ones(shape, kind, device);
        }
        Tensor::randn(0f32, 0.02, shape, device)?.to_dtype(kind)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        candle_core::bail!("{name} has no shape")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        true
    }
}

fn generate(model: &Llama, config: &Config, device: &Device, prompt: usize, tokens: usize) -> anyhow::Result<u64> {
    let mut cache = Cache::new(true, DType::BF16, config, device)?;
    let words = (0..BATCH * prompt).map(|at| (at * 7919 % config.vocab_size) as u32);
    let (mut input, mut position, mut sum) = (Tensor::from_iter(words, device)?.reshape((BATCH, prompt))?, 0, 0u64);
    for _ in 0..tokens {
        let next = model.forward(&input, position, &mut cache)?.argmax(1)?;
        position += input.dim(1)?;
        sum = next.to_vec1::<u32>()?.into_iter().fold(sum, |sum, word| sum.wrapping_mul(31).wrapping_add(word.into()));
        input = next.unsqueeze(1)?;
    }
    Ok(sum)
}

fn main() -> anyhow::Result<()> {
    let device = Device::new_cuda(0)?;
    device.set_seed(1)?;
    let config = Config {
        hidden_size: 2048,
        intermediate_size: 5632,
        num_hidden_layers: 12,
        num_attention_heads: 16,
        num_key_value_heads: 16,
        ..Config::config_7b_v2(false)
    };
    let model = Llama::load(VarBuilder::from_backend(Box::new(MadeUp), DType::BF16, device.clone()), &config)?;
    generate(&model, &config, &device, 8, 2)?;
    let start = Instant::now();
    let sums = [64, 384, 160].map(|prompt| generate(&model, &config, &device, prompt, 64));
    println!("result {:?}", sums.into_iter().collect::<Result<Vec<_>, _>>()?);
    println!("seconds {}", start.elapsed().as_secs_f64());
    Ok(())
}
