//! Signatures in minisign's format, and `sign`, which makes them.

use std::io::Cursor;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::Args;
use ct_codecs::{Base64, Decoder};
use minisign::{PublicKey, SecretKey, SignatureBox};

use crate::manifest::{self, Manifest};
use crate::{folder, sums, verify};

/// SHA256SUMS covers every file. The manifest is signed too, for those who fetch only that.
pub(crate) const SIGNED: [&str; 2] = [sums::NAME, manifest::NAME];
pub(crate) const SUFFIX: &str = ".minisig";

const PASSWORD: &str = "NINFER_SIGNING_PASSWORD";

pub(crate) fn is_signature(name: &str) -> bool {
    name.strip_suffix(SUFFIX).is_some_and(|signed| SIGNED.contains(&signed))
}

pub(crate) fn is_secret_key(bytes: &[u8]) -> bool {
    bytes.starts_with(b"untrusted comment:")
        && folder::decode(bytes).is_ok_and(|it| secret_key(&it).is_ok())
}

/// Reads a key's file, or the key itself.
pub(crate) fn public_key(given: &str) -> Result<PublicKey> {
    let is_literal = given.starts_with("RW") && !Path::new(given).exists();
    let text = if is_literal { given.into() } else { folder::read_text(given.as_ref())? };
    ensure!(secret_key(&text).is_err(), "--key names the secret key; give the public one");
    PublicKey::from_base64(key_line(&text)).context("--key is not a minisign public key")
}

pub(crate) fn check(key: &PublicKey, signed: &[u8], signature: &str) -> Result<()> {
    let signature = SignatureBox::from_string(signature)?;
    Ok(minisign::verify(key, &signature, Cursor::new(signed), true, false, false)?)
}

fn key_line(text: &str) -> &str {
    text.trim().lines().last().unwrap_or_default()
}

/// The library's own reader wants a checksum, which `minisign -G -W` leaves out.
fn secret_key(text: &str) -> Result<SecretKey> {
    Ok(SecretKey::from_bytes(&Base64::decode_to_vec(key_line(text), None)?)?)
}

#[derive(Args)]
pub(crate) struct Sign {
    /// The release folder
    dir: PathBuf,
    /// The secret key's file; its password is in NINFER_SIGNING_PASSWORD, or is asked for
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
}

impl Sign {
    pub(crate) fn run(self) -> Result<()> {
        let faults = verify::file_faults(&self.dir, false)?;
        ensure!(faults.is_empty(), "the folder is not as listed:\n  {}", faults.join("\n  "));
        let Manifest { version, commit, .. } = Manifest::read(&self.dir.join(manifest::NAME))?;
        let key = self.unlock()?;
        let public = PublicKey::from_secret_key(&key)?;
        for name in SIGNED {
            let comment = format!("file:{name}\tninfer {version}\t{}", commit.escape_debug());
            let signed = folder::read(&self.dir.join(name))?;
            let signature = minisign::sign(Some(&public), &key, &*signed, Some(&comment), None)?;
            folder::write(&self.dir.join(format!("{name}{SUFFIX}")), &signature.to_bytes())?;
        }
        println!("signed; the public key is {}", public.to_base64());
        Ok(())
    }

    fn unlock(&self) -> Result<SecretKey> {
        let path = self.key.display();
        let is_public = fs::canonicalize(&self.key).is_ok_and(|it| it.starts_with("/nix/store"));
        ensure!(!is_public, "{path} is in the Nix store, which all can read; make a new key");
        // It may be a pipe, which keeps a key off the disk.
        let bytes = fs::read(&self.key).with_context(|| format!("cannot read {path}"))?;
        let not_a_key = || format!("{path} is not a minisign secret key");
        let key = folder::decode(&bytes).and_then(|it| secret_key(&it)).with_context(not_a_key)?;
        if !key.is_encrypted() {
            return Ok(key);
        }
        SecretKey::from_box(key.to_box(None)?, env::var(PASSWORD).ok())
            .with_context(|| format!("cannot unlock {path}; {PASSWORD} can hold its password"))
    }
}
