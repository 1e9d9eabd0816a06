"""From logical program to logical program. These passes know no machine, and take no decision."""
