//! Telling what a file is from its first bytes.

use crate::{Blob, Cause};

/// The kinds of file that hold weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Safetensors,
    Gguf,
    Container,
    ContainerPart,
}

/// The file's kind, or what it is instead.
pub(crate) fn identify(file: &Blob) -> Result<Kind, Cause> {
    let head = file.read(0..file.len().min(512));
    let text = head.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&head).trim_ascii_start();
    let instead = match &*head {
        [b'G', b'G', b'U', b'F', ..] | [b'F', b'U', b'G', b'G', ..] => return Ok(Kind::Gguf),
        [b'N', b'I', b'N', b'F', b'E', b'R', 0, ..] => return Ok(Kind::Container),
        [b'N', b'I', b'N', b'P', b'R', b'T', 0, ..] => return Ok(Kind::ContainerPart),
        // A header's length, then the header.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => return Ok(Kind::Safetensors),
        [] => "the file is empty; download or copy it again",
        _ if text.starts_with(b"version https://git-lfs") => {
            "this is a Git LFS pointer, not the weights; run `git lfs pull`, or use `ninfer pull`"
        }
        [b'P', b'K', 3, 4, ..] => {
            "this is a zip archive or a pickled PyTorch checkpoint, which is never opened; unpack it, or get the model as safetensors or GGUF"
        }
        [0x80, 2..=5, ..] => {
            "this is a Python pickle, which is never opened; get the model as safetensors or GGUF"
        }
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] | [0xfd, b'7', b'z', b'X', b'Z', ..] => {
            "this is a compressed archive; unpack it first"
        }
        [b'l' | b'f', b'm', b'g', b'g', ..] | [b't', b'j', b'g', b'g', ..] => {
            "this is a GGML file, the format that came before GGUF; get the model as GGUF"
        }
        _ if head.len() < 9 => return Err(Cause::CutShort { found: head.len() as u64, needed: 9 }),
        _ if text.starts_with(b"<") => {
            "this is an HTML page, not a model; download the file itself (on huggingface.co its address has /resolve/, not /blob/), or use `ninfer pull`"
        }
        _ if text.starts_with(b"{") => {
            "this is JSON text, not weights; give the model's folder or its weights file"
        }
        _ if head.iter().all(|&byte| byte == 0) => {
            "the file starts with zeros, as an unfinished download does; download it again"
        }
        _ => {
            "this is not a safetensors, GGUF or .ninfer file; give one of those, or a model's folder"
        }
    };
    Err(Cause::NotAModel(instead.into()))
}

/// Fails unless a further file of a model is of the kind that its first file calls for.
pub(crate) fn expect(file: &Blob, expected: Kind) -> Result<(), Cause> {
    if identify(file)? == expected {
        return Ok(());
    }
    Err(Cause::damaged("it is of another kind than the model's other files"))
}
