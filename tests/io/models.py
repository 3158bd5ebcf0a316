"""A model in the PRISM language: a fast road that may be jammed, and a slow one."""

ROAD = """// A détour, for this mdp or a ctmc.
mdp
const double jam;
const int far = 2;
formula there = x=far;
module road
  x : [0..3] init 0;
  late : bool init false;
  [fast] x=0 -> jam : (x'=1) & (late'=true) + 1-jam : (x'=far);
  [slow] x=0 -> (x'=far);
  [] x=1 -> (x'=far);
  [] x=far -> (x'=3);
endmodule
label "home" = there;
label "never" = x=0 & late;
rewards "minutes"
  [fast] true : 10;
  [slow] true : 16;
  x=1 : 30;
  [] x=1 : 0.5;
endrewards
rewards
  true : 1;
endrewards
"""
