//! The numbers by which GGUF names its tensor types.

use crate::error::excerpt;
use crate::{FileFault, Format};

pub(super) fn format(tensor: &str, id: u32) -> Result<Format, FileFault> {
    Ok(match id {
        0 => Format::F32,
        1 => Format::F16,
        2 => Format::Q4_0,
        3 => Format::Q4_1,
        6 => Format::Q5_0,
        7 => Format::Q5_1,
        8 => Format::Q8,
        10 => Format::Q2K,
        11 => Format::Q3K,
        12 => Format::Q4K,
        13 => Format::Q5K,
        14 => Format::Q6K,
        20 => Format::Iq4Nl,
        23 => Format::Iq4Xs,
        30 => Format::Bf16,
        _ => {
            let name = other_name(id).map_or_else(|| format!("number {id}"), str::to_owned);
            let tensor = excerpt(format_args!("{tensor:?}"));
            return Err(FileFault::Unsupported(format!(
                "tensor {tensor} has the GGUF type {name}, which ninfer cannot read; use a file of F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K to Q6_K, IQ4_NL or IQ4_XS"
            )));
        }
    })
}

fn other_name(id: u32) -> Option<&'static str> {
    Some(match id {
        9 => "Q8_1",
        15 => "Q8_K",
        16 => "IQ2_XXS",
        17 => "IQ2_XS",
        18 => "IQ3_XXS",
        19 => "IQ1_S",
        21 => "IQ3_S",
        22 => "IQ2_S",
        24 => "I8",
        25 => "I16",
        26 => "I32",
        27 => "I64",
        28 => "F64",
        29 => "IQ1_M",
        31 => "Q4_0_4_4",
        32 => "Q4_0_4_8",
        33 => "Q4_0_8_8",
        34 => "TQ1_0",
        35 => "TQ2_0",
        39 => "MXFP4",
        40 => "NVFP4",
        41 => "Q1_0",
        42 => "Q2_0",
        43 => "F8_E4M3",
        _ => return None,
    })
}
