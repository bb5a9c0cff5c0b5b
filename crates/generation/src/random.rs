//! Values that cannot be foretold, from the operating system's generator.

/// `N` random bytes.
///
/// # Panics
/// If the system has no generator, where the standard library's hash maps panic too.
pub fn bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system has a random number generator");
    bytes
}

/// `prefix`, and 128 bits in hexadecimal. A stored response's id is all that guards it from the
/// other clients that share a key.
pub fn id(prefix: &str) -> String {
    format!("{prefix}{:032x}", u128::from_le_bytes(bytes()))
}

/// A seed for sampling.
pub fn seed() -> u64 {
    u64::from_le_bytes(bytes())
}
