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
}
