# The table of targets, checked. It uses only builtins, so tests.nix can run without flake inputs.
let
  inherit (builtins)
    attrNames
    attrValues
    concatMap
    elem
    filter
    head
    isAttrs
    isBool
    isInt
    isString
    length
    listToAttrs
    mapAttrs
    match
    ;

  platformOf = {
    x86_64-linux = "linux-x86_64";
    aarch64-linux = "linux-aarch64";
  };

  # The capabilities of an SM for which no row states any. crates/plan has the same, and the same rules.
  baseline = {
    wgmma = false;
    fp8 = false;
    fp4 = false;
    tma_decode = false;
    dependent_launch = false;
    coresident_decode = false;
    shared_kib = 99;
    step_tokens = 2048;
  };
  # Those that are on or off.
  switches = filter (name: isBool baseline.${name}) (attrNames baseline);

  unless = holds: problem: if holds then [ ] else [ problem ];
  isSm = sm: isString sm && match "([89]|[1-9][0-9])[0-9][af]?" sm != null;

  capabilityProblems =
    sm: stated:
    let
      has = baseline // stated;
      isOn = name: isBool has.${name} && has.${name};
      isAtLeast = least: name: isInt has.${name} && has.${name} >= least;
    in
    map (name: "has the unknown capability `${name}`; choose from ${toString (attrNames baseline)}") (
      attrNames (removeAttrs stated (attrNames baseline))
    )
    ++ concatMap (name: unless (isBool has.${name}) "needs `${name}` to be true or false") switches
    ++ unless (
      isOn "wgmma" || isOn "fp4" -> match ".*[af]" sm != null
    ) ''can have `wgmma` or `fp4` only with an `sm` that ends in a letter, like "90a"''
    ++ unless (isOn "fp4" -> isOn "fp8") "must have `fp8` if it has `fp4`, since they share a kernel"
    ++ unless (isAtLeast baseline.shared_kib "shared_kib") "needs a `shared_kib` of 99 or more"
    ++ unless (isAtLeast 1 "step_tokens") "needs a `step_tokens` of 1 or more";

  # What is wrong with a row, each as the rest of a sentence.
  problems =
    row:
    let
      unknown = attrNames (removeAttrs row [ "platforms" "sm" "cuda" "capabilities" ]);
      capabilities = row.capabilities or { };
      ofFields =
        map (field: "has the unknown field `${field}`") unknown
        ++ unless (row ? sm == row ? cuda) "must have both `sm` and `cuda`, or neither"
        ++ unless (row ? sm -> isSm row.sm) ''needs an `sm` like "86" or "90a", from "80" up''
        ++ unless (row ? capabilities -> row ? sm) "has `capabilities`, but no `sm`"
        ++ unless (isAttrs capabilities) "needs `capabilities` like { fp8 = true; }";
    in
    if ofFields == [ ] && row ? sm then capabilityProblems row.sm capabilities else ofFields;

  # The rows of a table that state the capabilities of `sm`.
  statingIn = table: sm: filter (row: row ? capabilities && row.sm or null == sm) (attrValues table);

  # Checks a row, before its toolkit is looked for, and gives it every capability of its SM: as it
  # states them itself, or else as `table` does.
  completeRow =
    table: name: row:
    let
      stating = statingIn table row.sm;
      inherited = if stating == [ ] then { } else (head stating).capabilities;
    in
    if problems row != [ ] then
      throw "the row ${name} ${head (problems row)}"
    else if !row ? sm then
      row
    else if length stating > 1 then
      throw "several rows state the `capabilities` of sm_${row.sm}; keep one row's"
    else
      row // { capabilities = baseline // row.capabilities or inherited; };

  table = fromTOML (builtins.readFile ./targets.toml);
  rows = mapAttrs (completeRow table) table;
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
  inherit problems completeRow platformOf rows rowsFor archivesFor switches;

  # A row that is not in the table, as the table's own are.
  ownRow = completeRow table;

  # As cubin.sh takes them: "fp4=0 fp8=1 ...".
  switchWords =
    capabilities: toString (map (name: "${name}=${if capabilities.${name} then "1" else "0"}") switches);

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
