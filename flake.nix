{
  description = "ninfer: an LLM engine on its own kernels, built once per NVIDIA architecture";

  inputs = {
    nixpkgs.url = "github:NixOS/nixpkgs/nixos-26.05";
    crane.url = "github:ipetkov/crane/v0.23.4";
  };

  outputs =
    { self, nixpkgs, crane }:
    let
      inherit (nixpkgs) lib;
      targets = import ./nix/targets.nix;
      commit = self.rev or self.dirtyRev or "unknown";
      perSystem = lib.genAttrs targets.systems (system: import ./nix { inherit nixpkgs crane system commit; });
      each = output: lib.mapAttrs (_: outputs: outputs.${output}) perSystem;
      on =
        system:
        perSystem.${system} or (throw "ninfer builds on ${toString targets.systems}, not on ${system}");
    in
    {
      packages = each "packages";
      apps = each "apps";
      checks = each "checks";
      devShells = each "devShells";

      hydraJobs = { inherit (self) packages checks; };
      nixosModules.default = import ./nix/module.nix self.packages;

      # Builds a row that the table lacks: mkNinfer { system = "x86_64-linux"; sm = "80"; cuda = "12.8"; }
      # It may state `capabilities` as a row of nix/targets.toml does.
      lib.mkNinfer = { system, ... }@row: (on system).mkNinfer (removeAttrs row [ "system" ]);

      # The very packages above, from this flake's lock, so the consumer need allow nothing unfree.
      overlays.default =
        final: _prev:
        let
          inherit (final.stdenv.hostPlatform) system;
          add = name: _: {
            name = "ninfer-${name}";
            value =
              (on system).packages."ninfer-${name}"
                or (throw "the row ${name} of nix/targets.toml is not built on ${system}");
          };
        in
        lib.mapAttrs' add targets.rows;
    };
}
