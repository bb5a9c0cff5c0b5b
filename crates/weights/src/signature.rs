//! Telling what a file is from its first bytes.

use crate::error::excerpt;
use crate::{Blob, FileFault};

const HEAD_BYTES: usize = 512;

/// The kinds of file that hold weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileKind {
    Safetensors,
    Gguf,
    Container,
    ContainerPart,
}

/// The file's kind, or what it is instead.
pub(crate) fn identify(file: &Blob) -> Result<FileKind, FileFault> {
    let head = file.read(0..file.len().min(HEAD_BYTES));
    let instead = match &*head {
        [b'G', b'G', b'U', b'F', ..] | [b'F', b'U', b'G', b'G', ..] => return Ok(FileKind::Gguf),
        [b'N', b'I', b'N', b'F', b'E', b'R', 0, ..] => return Ok(FileKind::Container),
        [b'N', b'I', b'N', b'P', b'R', b'T', 0, ..] => return Ok(FileKind::ContainerPart),
        // A header's length, then the header.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => return Ok(FileKind::Safetensors),
        _ if let Some(cause) = failed_download(file) => return Err(cause),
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
        _ if head.len() < 9 => {
            return Err(FileFault::CutShort { found: head.len() as u64, needed: 9 });
        }
        _ if as_text(&head).starts_with(b"{") => {
            "this is JSON text, not weights; give the model's folder or its weights file"
        }
        _ if head.iter().all(|&byte| byte == 0) => {
            "the file starts with zeros, as an unfinished download does; download it again"
        }
        _ => {
            "this is not a safetensors, GGUF or .ninfer file; give one of those, or a model's folder"
        }
    };
    Err(FileFault::NotAModel(instead.into()))
}

/// Recognises what a failed download leaves in a file's place.
pub(crate) fn failed_download(file: &Blob) -> Option<FileFault> {
    let head = file.read(0..file.len().min(HEAD_BYTES));
    let text = as_text(&head);
    let is_prose = |line: &&str| {
        let letters = line.chars().all(|letter| !letter.is_control() || letter.is_whitespace());
        let is_reply = line.starts_with(char::is_alphanumeric) || line.starts_with("{\"error\"");
        letters && is_reply && line.contains(' ') && file.len() < HEAD_BYTES
    };
    Some(FileFault::NotAModel(if text.is_empty() && file.len() < HEAD_BYTES {
        "the file is empty; download or copy it again".into()
    } else if text.starts_with(b"version https://git-lfs") {
        "this is a Git LFS pointer, not the file itself; run `git lfs pull`, or use `ninfer pull`"
            .into()
    } else if matches!(text, [b'<', b'!' | b'?' | b'A'..=b'Z' | b'a'..=b'z', ..]) {
        "this is an HTML page, not a model; download the file itself (on huggingface.co its address has /resolve/, not /blob/), or use `ninfer pull`".into()
    } else {
        let line = str::from_utf8(text).ok().filter(is_prose)?.lines().next()?;
        let line = excerpt(format_args!("{line:?}"));
        format!(
            "this is text, as a refused download leaves, not a model: {line}; download it again, or use `ninfer pull`"
        )
    }))
}

fn as_text(head: &[u8]) -> &[u8] {
    head.strip_prefix(b"\xef\xbb\xbf").unwrap_or(head).trim_ascii_start()
}

/// Fails unless a further file of a model is of the kind that its first file calls for.
pub(crate) fn expect(file: &Blob, expected: FileKind) -> Result<(), FileFault> {
    if identify(file)? == expected {
        return Ok(());
    }
    Err(FileFault::damaged("it is of another kind than the model's other files"))
}
