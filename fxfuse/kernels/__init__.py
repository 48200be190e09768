"""Program + layouts + GPU -> Plan. Pure functions, which need no GPU."""
