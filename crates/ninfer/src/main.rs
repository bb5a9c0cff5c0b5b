//! The `ninfer` program.

fn main() {
    let package = ninfer::embedded().map_or("cpu".to_owned(), |it| format!("sm{}", it.sm));
    println!("ninfer {} ({package})", env!("CARGO_PKG_VERSION"));
}
