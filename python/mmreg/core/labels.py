"""The label values of cardiac structures, which follow the ACDC data set."""

RV = 1  # the cavity of the right ventricle
MYOCARDIUM = 2  # of the left ventricle
LV = 3  # the cavity of the left ventricle
STRUCTURES = {"lv": LV, "myocardium": MYOCARDIUM, "rv": RV}
