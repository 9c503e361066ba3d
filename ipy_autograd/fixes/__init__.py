def Bench(*a): pass
def attach(report, bench): return report.findings
