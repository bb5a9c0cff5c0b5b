//! `ninfer manual`.

use crate::Home;

#[test]
fn the_manual_has_each_commands_flags_and_nothing_of_this_build_or_user() {
    let home = Home::new();
    let mut command = home.command(&["manual", "share"]);
    assert!(command.env("NINFER_API_KEY", "sesame").status().unwrap().success());
    for (path, flag) in [
        ("man/man1/ninfer.1", "prompt"),
        ("man/man1/ninfer-serve.1", r"api\-key\-file"),
        ("man/man1/ninfer-doctor.1", r"self\-test"),
        ("bash-completion/completions/ninfer", "--self-test"),
        ("bash-completion/completions/ninfer-serve", "--api-key-file"),
        ("fish/vendor_completions.d/ninfer.fish", "self-test"),
        ("powershell/ninfer.ps1", "--self-test"),
        ("zsh/site-functions/_ninfer-serve", "--api-key-file"),
    ] {
        let text = String::from_utf8(home.read(&format!("share/{path}"))).unwrap();
        assert!(text.contains(flag), "{path} lacks {flag}");
        for private in ["sesame", "(ninfer-", r"(ninfer\-"] {
            assert!(!text.contains(private), "{path} has {private}");
        }
    }
    home.write("file", "");
    home.run("manual file").refused("cannot write file/man");
}
