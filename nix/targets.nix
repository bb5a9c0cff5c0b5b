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

  # The attributes that `entries name row` lists, for each of these rows.
  fromRows = entries: some: listToAttrs (concatMap (name: entries name some.${name}) (attrNames some));
  entry = name: value: [ { inherit name value; } ];
  entryIf = holds: name: value: if holds then entry name value else [ ];

  rowsFor = system: fromRows (name: row: entryIf (elem platformOf.${system} row.platforms) name row) rows;

  # x86_64-linux builds for every platform, and another system for its own.
  archivesFor =
    system: mkArchive:
    fromRows (
      name: row:
      concatMap (
        platform:
        entryIf (system == "x86_64-linux" || platform == platformOf.${system}) "release-${name}-${platform}" (
          mkArchive name row platform
        )
      ) row.platforms
    ) rows;
in
{
  inherit problems checkRow platformOf rows rowsFor archivesFor;

  systems = filter (system: elem platformOf.${system} platforms) (attrNames platformOf);

  # Every package that the table gives a system.
  packagesFor =
    system:
    { mkEngine, mkKernels, mkArchive, mkImage }:
    archivesFor system mkArchive
    // fromRows (
      name: row:
      entry "ninfer-${name}" (mkEngine name row)
      ++ entry "image-${name}" (mkImage name row (mkArchive name row platformOf.${system}))
      ++ entryIf (row ? sm) "kernels-${name}" (mkKernels row)
    ) (rowsFor system);
}
