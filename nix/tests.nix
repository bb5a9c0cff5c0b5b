# Tests of the Nix code that needs no flake inputs: nix-instantiate --eval --strict nix/tests.nix
let
  targets = import ./targets.nix;
  manifest = import ./manifest.nix;

  expect =
    got: wanted:
    got == wanted || throw "expected ${builtins.toJSON wanted}, and got ${builtins.toJSON got}";

  a = {
    name = "a";
    source = "a.cu";
    headers = [ "shared.cuh" ];
  };
  b = a // {
    name = "b";
    source = "b.cu";
  };
  files = [ "a.cu" "b.cu" "shared.cuh" ];
  ownership = units: manifest.problemsOf units files;

  cudaRow = sm: targets.problems { inherit sm; cuda = "13.1"; };
  badSm = [ ''needs an `sm` like "86" or "90a", from "80" up'' ];

  stating = sm: capabilities: targets.problems { inherit sm capabilities; cuda = "13.1"; };
  says = problems: words: expect (map (problem: builtins.match ".*${words}.*" problem) problems) [ [ ] ];
  ownRow = row: targets.ownRow "own" (row // { cuda = "13.1"; });
  unitsOf = row: map (unit: unit.name) (manifest.unitsFor row.capabilities);
  blackwell = { fp8 = true; fp4 = true; };
  ada = { sm = "89"; cuda = "13.1"; capabilities.fp8 = true; };
in
{
  everyKernelFileIsOwned = expect manifest.problems [ ];
  sharedHeader = expect (ownership [ a b ]) [ ];
  unlistedFile = expect (ownership [ a ]) [ "b.cu is in no entry" ];
  glob = expect (ownership [ a (b // { headers = [ "*.cuh" ]; }) ]) [ "*.cuh is listed, but is no file" ];
  sourceAsHeader = expect (ownership [ a (b // { headers = [ "a.cu" ]; }) ]) [ "the source a.cu is listed twice" ];
  sameName = expect (builtins.head (ownership [ a (b // { name = "a"; }) ])) "two entries are named a";

  everyRowIsValid = builtins.deepSeq targets.rows true;
  cpuIsOnEverySystem = expect (map (system: targets.rowsFor system ? cpu) targets.systems) [ true true ];
  goodSms = expect (builtins.concatMap cudaRow [ "80" "90a" "120a" "100f" ]) [ ];
  badSms = map (sm: expect (cudaRow sm) badSm) [ "75" "sm86" "9.0" "90aa" 86 ];
  smWithoutToolkit = expect (targets.problems { sm = "86"; }) [ "must have both `sm` and `cuda`, or neither" ];
  misspeltField = expect (targets.problems { arch = "86"; }) [ "has the unknown field `arch`" ];

  rowsShareAnSm = expect targets.rows.sm90a-cuda12.capabilities targets.rows.sm90a.capabilities;
  ownRowTakesTheTables = expect (ownRow { sm = "90a"; }).capabilities targets.rows.sm90a.capabilities;
  newSmIsPlain = expect (unitsOf (ownRow { sm = "90"; })) (unitsOf targets.rows.sm86);
  newSmGetsWhatItStates = expect (unitsOf (ownRow { sm = "121a"; capabilities = blackwell; })) (unitsOf targets.rows.sm120a);
  statedTwice = expect (builtins.tryEval (targets.completeRow { one = ada; two = ada; } "one" ada)).success false;
  misspeltCapability = says (stating "89" { fp9 = true; }) "unknown capability `fp9`";
  notASwitch = says (stating "89" { fp8 = "yes"; }) "true or false";
  notASet = says (stating "89" [ "fp8" ]) "`capabilities` like";
  wgmmaWithoutLetter = says (stating "90" { wgmma = true; }) "ends in a letter";
  fp4Alone = says (stating "120a" { fp4 = true; }) "must have `fp8`";
  littleSharedMemory = says (stating "86" { shared_kib = 48; }) "99 or more";
  emptyStep = says (stating "86" { step_tokens = 0; }) "1 or more";
  capabilitiesWithoutSm = says (targets.problems { capabilities = { }; }) "but no `sm`";
}
