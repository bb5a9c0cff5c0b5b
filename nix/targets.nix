# The table of targets, checked. It uses only builtins, so tests.nix can run without flake inputs.
let
  inherit (builtins)
    attrNames
    attrValues
    concatMap
    elem
    filter
    head
    isString
    listToAttrs
    mapAttrs
    match
    ;

  platformOf = {
    x86_64-linux = "linux-x86_64";
    aarch64-linux = "linux-aarch64";
  };

  problems =
    row:
    let
      unknown = attrNames (removeAttrs row [ "platforms" "sm" "cuda" ]);
      isSm = sm: isString sm && match "([89]|[1-9][0-9])[0-9][af]?" sm != null;
      unless = holds: problem: if holds then [ ] else [ problem ];
    in
    map (field: "has the unknown field `${field}`") unknown
    ++ unless (row ? sm == row ? cuda) "must have both `sm` and `cuda`, or neither"
    ++ unless (row ? sm -> isSm row.sm) ''needs an `sm` like "86" or "90a", from "80" up'';

  # Runs before a row's toolkit is looked for.
  checkRow =
    name: row: if problems row == [ ] then row else throw "the row ${name} ${head (problems row)}";

  rows = mapAttrs checkRow (fromTOML (builtins.readFile ./targets.toml));
  platforms = concatMap (row: row.platforms) (attrValues rows);
in
{
  inherit problems checkRow rows;

  systems = filter (system: elem platformOf.${system} platforms) (attrNames platformOf);

  rowsFor =
    system:
    let
      names = filter (name: elem platformOf.${system} rows.${name}.platforms) (attrNames rows);
      entry = name: {
        inherit name;
        value = rows.${name};
      };
    in
    listToAttrs (map entry names);
}
